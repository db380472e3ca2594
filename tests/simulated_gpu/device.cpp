// A T4 inside a CPU build of torch: a device guard, allocators, generators and kernels under the CUDA dispatch key.
// __init__.py builds it, and says what it simulates. Formatted by clang-format: Google's style, 120 columns.

#define AT_PER_OPERATOR_HEADERS  // All of ATen.h would take twice as long to compile.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/native/transformers/sdp_utils_cpp.h>
#include <ATen/ops/empty.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <fstream>
#include <map>
#include <set>

using namespace at;
using c10::DispatchKey;
using c10::DispatchKeySet;
using std::string;
#define LOCK std::lock_guard<std::recursive_mutex> lock(*mutex)

// Made with `new` and never destroyed, because tensors are still freed while the process exits.
static const Device GPU(kCUDA, 0);
static auto* mutex = new std::recursive_mutex;
static bool hollow = false;
static auto& counts = *new std::map<string, int64_t>;
static auto& faults_file = *new string;

static void count(const string& name) {
  LOCK;
  counts[name]++;
}

// Written at once, because nbmem's workers end without running exit handlers.
static void fault(const string& text) {
  LOCK;
  std::ofstream(faults_file, std::ios::app) << text + "\n";
}

// Streams. Work runs at once, and clocks tell whether a GPU could have run it in another order.
constexpr int STREAMS = 32;
static thread_local int stream = 0;
// issued[s] counts the launches on s. The host has waited for done[s] of them, and s for awaited[s][t] of t's.
static int64_t issued[STREAMS], done[STREAMS], awaited[STREAMS][STREAMS];
static auto* pending = new std::vector<std::function<void()>>[STREAMS];

static void synchronize(int s, const string& why) {
  std::vector<std::function<void()>> work;
  {
    LOCK;
    done[s] = issued[s];
    work.swap(pending[s]);
    counts["sync:" + string(s ? "side " : "") + why]++;
    for (int t = 0; t < STREAMS; t++) done[t] = std::max(done[t], awaited[s][t]);
  }
  for (auto& one : work) one();
}

// Memory.
struct Block {
  void* data;
  int64_t size, serial;
  bool mapped;
  int home;
  int64_t read[STREAMS], wrote[STREAMS];
  bool recorded[STREAMS] = {};  // By `record_stream`, after which the allocator itself waits for that stream.
};

// `capacity` is what the GPU has beside the context. `limit` is the cap that a program may put on the allocator.
static int64_t allocated, peak, capacity = INT64_MAX, limit = INT64_MAX, serial, pinned_bytes;
static auto& history = *new std::vector<int64_t>;
static auto& pinned = *new std::map<const char*, size_t>;
static auto& registered = *new std::set<const char*>;

static void release(void* context) {
  auto* block = static_cast<Block*>(context);
  LOCK;
  allocated -= block->size;
  history.insert(history.end(), {block->serial, -block->size});
  for (int t = 0; t < STREAMS; t++)
    if (t != block->home && !block->recorded[t] &&
        std::max(block->read[t], block->wrote[t]) > std::max(done[t], awaited[block->home][t]))
      fault("memory was freed while another stream may use it");
  if (block->mapped)
    munmap(block->data, block->size);
  else
    free(block->data);
  delete block;
}

struct GpuAllocator : Allocator {
  DataPtr allocate(size_t n) override {
    if (!n) return {nullptr, GPU};
    LOCK;
    int64_t size = (n + 511) / 512 * 512;
    TORCH_CHECK_WITH(OutOfMemoryError, allocated + size <= std::min(limit, capacity),
                     "CUDA out of memory. Tried to allocate ", size, " bytes. The simulated GPU holds ", allocated,
                     ".");
    auto* block = new Block{nullptr, size, ++serial, hollow && size > 512, stream, {}, {}};
    block->data = block->mapped ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                                : memset(aligned_alloc(512, size), 0xFF, size);
    block->wrote[stream] = issued[stream];  // Earlier work of this stream may still be using these bytes.
    peak = std::max(peak, allocated += size);
    history.insert(history.end(), {serial, size});
    return {block->data, block, release, GPU};
  }

  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
} gpu_allocator;

struct PinnedAllocator : Allocator {
  DataPtr allocate(size_t n) override {
    LOCK;
    size_t size = 64;
    while (size < n) size *= 2;
    void* data = aligned_alloc(64, size);
    pinned[(char*)data] = size;
    pinned_bytes += size;
    return {data, data,
            [](void* p) {
              LOCK;
              pinned.erase((char*)p);
              free(p);
            },
            Device(kCPU)};
  }

  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
} pinned_allocator;

static bool is_pinned(const void* p) {
  LOCK;
  auto at = pinned.upper_bound((const char*)p);
  return at != pinned.begin() && (--at, (const char*)p < at->first + at->second);
}

// A read races with a write, and a write with either, of another stream that nobody has waited for.
static void touch(const Tensor& t, bool writes, const string& name) {
  auto* block = t.storage().data_ptr().cast_context<Block>(release);
  if (!block) return;
  LOCK;
  for (int s = 0; s < STREAMS; s++)
    if (s != stream && std::max(block->wrote[s], writes ? block->read[s] : 0) > std::max(done[s], awaited[stream][s]))
      fault(name + " races with another stream");
  (writes ? block->wrote : block->read)[stream] = issued[stream];
}

static void launch(const string& name) {
  LOCK;
  issued[stream]++;
  counts[name]++;
}

static Tensor on_host(const Tensor& t) {  // The same bytes.
  if (hollow) return at::detail::empty_strided_meta(t.sizes(), t.strides(), t.scalar_type());
  Storage bytes(Storage::use_byte_size_t(), t.storage().nbytes(), DataPtr(t.storage().mutable_data(), Device(kCPU)));
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(bytes), DispatchKeySet(DispatchKey::CPU), t.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  return alias;
}

static Tensor empty_on_gpu(IntArrayRef sizes, IntArrayRef strides, ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, &gpu_allocator, DispatchKeySet(DispatchKey::CUDA), dtype);
}

struct Plainly {  // No autograd, autocast or mode sees what a kernel does.
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset |
                                           DispatchKeySet({DispatchKey::Python, DispatchKey::PythonTLSSnapshot})};
};

// Random numbers: a state of the GPU's own, apart from the host's.
struct GpuGenerator : c10::GeneratorImpl {
  Generator inner = at::detail::createCPUGenerator();

  GpuGenerator() : GeneratorImpl(GPU, DispatchKeySet(DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed ^ 0x5bd1e995); }

  uint64_t current_seed() const override { return inner.current_seed() ^ 0x5bd1e995; }

  void set_offset(uint64_t) override {}

  uint64_t get_offset() const override { return 0; }

  uint64_t seed() override { return inner.seed(); }

  void set_state(const TensorImpl& state) override { inner.unsafeGetGeneratorImpl()->set_state(state); }

  c10::intrusive_ptr<TensorImpl> get_state() const override { return inner.unsafeGetGeneratorImpl()->get_state(); }

  GeneratorImpl* clone_impl() const override {
    auto* copy = new GpuGenerator;
    copy->inner = inner.clone();
    return copy;
  }
};

static auto& default_generator = *new Generator;

struct Drawing {  // While it lasts, the host's default generator holds this one's state.
  Generator gpu, host = at::detail::getDefaultCPUGenerator();
  Tensor kept = host.get_state();

  Drawing(Generator g) : gpu(g) { host.set_state(gpu.get_state()); }

  ~Drawing() {
    gpu.set_state(host.get_state());
    host.set_state(kept);
  }
};

struct Hooks : CUDAHooksInterface {
  void init() const override {}

  bool isBuilt() const override { return true; }

  bool isAvailable() const override { return true; }

  bool hasCUDA() const override { return true; }

  bool hasPrimaryContext(DeviceIndex) const override { return true; }

  int getNumGPUs() const override { return 1; }

  DeviceIndex deviceCount() const override { return 1; }

  DeviceIndex current_device() const override { return 0; }

  DeviceIndex getCurrentDevice() const override { return 0; }

  bool isPinnedPtr(const void* p) const override { return is_pinned(p); }

  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }

  Allocator* getCUDADeviceAllocator() const override { return &gpu_allocator; }

  const Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator; }

  Generator getNewGenerator(DeviceIndex) const override {
    auto made = make_generator<GpuGenerator>();
    if (!default_generator.defined()) default_generator = made;
    return made;
  }
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }

  Device exchangeDevice(Device d) const override {
    setDevice(d);
    return GPU;
  }

  Device getDevice() const override { return GPU; }

  void setDevice(Device d) const override { TORCH_CHECK(d.index() <= 0, "CUDA error: invalid device ordinal"); }

  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return Stream(Stream::UNSAFE, GPU, stream); }

  Stream getDefaultStream(Device) const override { return Stream(Stream::UNSAFE, GPU, 0); }

  Stream exchangeStream(Stream s) const override {
    auto old = getStream(GPU);
    stream = s.id();
    return old;
  }

  DeviceIndex deviceCount() const noexcept override { return 1; }

  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}

  void block(void*, const Stream&) const override {}

  bool queryEvent(void*) const override { return true; }

  void synchronizeStream(const Stream& s) const override { synchronize(s.id(), "stream"); }

  void synchronizeDevice(const DeviceIndex) const override { synchronize(0, "device"); }
};

// A non-blocking copy of pinned memory lasts until its stream is synchronized: a target holds 0xFF until then, and a
// source must not change.
static Tensor& copy_kernel(Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta() || to.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (to.is_meta() || !to.numel() || to.is_same(from)) return to;
  Plainly plainly;
  string name = !from.is_cuda() ? "copy to GPU" : !to.is_cuda() ? "copy to host" : "copy_";
  launch(name);
  if (from.is_cuda()) touch(from, false, name);
  if (to.is_cuda()) touch(to, true, name);
  Tensor target = to.is_cuda() ? on_host(to) : to, source = from.is_cuda() ? on_host(from) : from;
  // What is pinned in place goes back and forth on one stream, which keeps its copies in order with no wait.
  if (name != "copy_" && non_blocking) {
    LOCK;
    auto address = (const char*)(to.is_cuda() ? from : to).const_data_ptr();
    auto next = registered.upper_bound(address);  // The address may lie anywhere in such a range.
    if (next != registered.begin() && address < *std::prev(next) + pinned[(char*)*std::prev(next)])
      for (auto& one : std::exchange(pending[stream], {})) one();
  }
  bool is_late = name != "copy_" && non_blocking && is_pinned((to.is_cuda() ? from : to).const_data_ptr());
  if (hollow) {
    if (!to.is_cuda() && to.numel() < 1 << 16) to.fill_(1);
  } else if (is_late && !to.is_cuda()) {
    Tensor values = source.clone();
    if (to.is_contiguous()) memset(to.data_ptr(), 0xFF, to.nbytes());
    LOCK;
    pending[stream].push_back([=] {
      Plainly plainly;
      target.copy_(values);
    });
  } else {
    target.copy_(source);
    if (is_late && from.is_contiguous()) {
      Tensor values = source.clone();
      LOCK;
      pending[stream].push_back([=] {
        if (memcmp(values.data_ptr(), source.data_ptr(), values.nbytes())) {
          LOCK;
          fault("pinned memory changed in transit");
        }
      });
    }
  }
  if (name != "copy_" && !non_blocking) synchronize(stream, name);
  return to;
}

using Names = std::set<string>;
// CUDA refuses these a mix of dtypes, which a CPU would promote.
static const Names ONE_DTYPE{"mm",
                             "addmm",
                             "bmm",
                             "baddbmm",
                             "addmv",
                             "dot",
                             "convolution",
                             "convolution_backward",
                             "native_layer_norm",
                             "native_group_norm",
                             "_scaled_dot_product_efficient_attention",
                             "_fused_adamw_"};
// Computed in fp32 and rounded once, as tensor cores do. A CPU is also far faster that way.
static const Names UPCAST{"mm",
                          "addmm",
                          "bmm",
                          "baddbmm",
                          "convolution",
                          "convolution_backward",
                          "native_layer_norm",
                          "native_layer_norm_backward",
                          "_softmax",
                          "_log_softmax",
                          "_softmax_backward_data",
                          "_log_softmax_backward_data"};
// Beside pointwise operations, these take a host tensor of no dimensions.
static const Names HOST_SCALARS{"fill_", "masked_fill_", "index_fill_", "where", "_index_put_impl_",
                                "div",   "floor_divide", "remainder",   "eq",    "ne",
                                "lt",    "le",           "gt",          "ge",    "lerp",
                                "pow",   "add",          "sub",         "mul"};
// The host waits for these, to read a value or the size of the result.
static const Names WAITS{
    "_local_scalar_dense", "nonzero",           "masked_select", "equal",     "_unique2",
    "unique_consecutive",  "repeat_interleave", "bincount",      "_ctc_loss", "_ctc_loss_backward"};

// By operation, the inputs for which torch compiles its kernel at run time. compiled_at_run_time.py has the lists.
enum Inputs { ANY_INPUT, COMPLEX, COMPLEX32 };

static auto& compiled_at_run_time = *new std::map<string, Inputs>;

static bool needs_nvrtc(const string& name, const Tensor& t) {
  auto found = compiled_at_run_time.find(name);
  if (found == compiled_at_run_time.end()) return false;
  if (found->second == COMPLEX) return t.is_complex();
  if (found->second == COMPLEX32) return t.scalar_type() == kComplexHalf;
  return true;
}

// cuBLAS and cuDNN take memory beside torch's allocator, and fail in their own words when the GPU has none left.
constexpr int64_t LIBRARY_BYTES = 64 << 20;  // Made up.

static void check_room_for_library(const string& name) {
  LOCK;
  if (allocated + LIBRARY_BYTES <= capacity) return;
  TORCH_CHECK(name.rfind("convolution", 0) != 0, "cuDNN error: CUDNN_STATUS_ALLOC_FAILED");
  TORCH_CHECK(name != "mm" && name != "addmm" && name != "bmm" && name != "baddbmm",
              "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`");
}

// Any operation: CUDA's checks, and then the CPU's kernel on the same bytes.
static void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const string name = schema.name().substr(schema.name().find("::") + 2);
  const size_t first = stack->size() - schema.arguments().size();
  const bool upcasts = UPCAST.count(name) && !hollow, indexes = name == "index" || name == "_index_put_impl_";

  struct Given {
    Tensor gpu, host;
    bool writes, resized;
  };

  std::vector<Given> given;
  Generator generator = default_generator;
  std::optional<ScalarType> dtype;
  bool narrow = false, waits = WAITS.count(name), needs_shapes = false;
  Plainly plainly;
  check_room_for_library(name);
  launch(name);
  for (size_t i = 0; i < schema.arguments().size(); i++) {
    const auto& argument = schema.arguments()[i];
    const bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    auto convert = [&](const Tensor& t) -> Tensor {
      if (!t.defined()) return t;
      const bool is_index = indexes && argument.name() == "indices";
      waits |= is_index && (t.scalar_type() == kBool || !t.is_cuda());
      if (!t.is_cuda()) {
        bool is_scalar = !t.dim() && !writes && (op.hasTag(Tag::pointwise) || HOST_SCALARS.count(name));
        TORCH_CHECK(is_scalar || is_index || (name.rfind("_ctc_loss", 0) == 0 && i),
                    "Expected all tensors to be on the "
                    "same device, but ",
                    argument.name(), " of ", name, " is on ", t.device(), " and others are on cuda:0");
        return t;
      }
      TORCH_CHECK(!is_index || given.size(),
                  "indices should be either on cpu or on the same device as the indexed tensor");
      if (ONE_DTYPE.count(name) && t.is_floating_point()) {
        TORCH_CHECK(dtype.value_or(t.scalar_type()) == t.scalar_type(), name, ": expected scalar type ", *dtype,
                    " but found ", t.scalar_type());
        dtype = t.scalar_type();
      }
      if (t.scalar_type() == kBFloat16 && ONE_DTYPE.count(name))
        fault(name + " in bf16, which a T4 has no hardware for");
      if (needs_nvrtc(name, t)) fault(c10::str(name, " of ", t.scalar_type(), " is compiled at run time by NVRTC"));
      touch(t, writes, name);
      for (auto& one : given)
        if (one.gpu.is_same(t)) {
          one.writes |= writes;
          return one.host;
        }
      const bool resized = writes && !t.numel(), is_narrow = upcasts && t.is_floating_point() && t.itemsize() == 2;
      Tensor host = resized ? at::empty(t.sizes(), t.options().device(hollow ? kMeta : kCPU)) : on_host(t);
      narrow |= is_narrow;
      needs_shapes |= resized;
      given.push_back({t, is_narrow ? host.to(kFloat) : host, writes, resized});
      return given.back().host;
    };
    auto& value = (*stack)[first + i];
    if (value.isTensor())
      value = convert(value.toTensor());
    else if (value.isList()) {
      auto list = value.toList().copy();
      for (size_t j = 0; j < list.size(); j++)
        if (list.get(j).isTensor()) list.set(j, convert(list.get(j).toTensor()));
      value = list;
    } else if (value.isDevice())
      value = Device(hollow ? kMeta : kCPU);
    else if (value.isGenerator()) {
      generator = value.toGenerator();
      value = c10::IValue();
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    } else if (upcasts && argument.name() == "half_to_float")
      value = false;
    else if (upcasts && argument.name() == "input_dtype" && value.toScalarType() != kDouble)
      value = kFloat;
  }
  if (waits) synchronize(stream, name);
  if (hollow && !needs_shapes) {
    std::vector<c10::IValue> results;
    if (name == "_local_scalar_dense") results.push_back(given[0].gpu.is_floating_point() ? Scalar(1.0) : Scalar(1));
    for (auto& one : given)
      if (one.writes && schema.returns().size()) results.push_back(one.gpu);
    if (results.size() == schema.returns().size() && (schema.is_mutable() || name == "_local_scalar_dense")) {
      stack->resize(first);
      stack->insert(stack->end(), results.begin(), results.end());
      return;
    }
  }
  {
    std::optional<Drawing> drawing;
    if (op.hasTag(Tag::nondeterministic_seeded) && !hollow) drawing.emplace(generator);
    op.redispatchBoxed(DispatchKeySet(hollow ? DispatchKey::Meta : DispatchKey::CPU), stack);
  }
  for (auto& one : given) {
    if (one.resized) one.gpu.resize_(one.host.sizes());
    if (one.writes && !hollow && (one.resized || one.host.dtype() != one.gpu.dtype())) on_host(one.gpu).copy_(one.host);
  }
  for (size_t i = first; i < stack->size(); i++) {
    auto restore = [&](const Tensor& t) -> Tensor {
      if (!t.defined()) return t;
      for (auto& one : given)
        if (one.host.is_same(t)) return one.gpu;
      const bool narrows = narrow && t.is_floating_point() && !(name == "native_layer_norm" && i > first);
      Tensor dense = t.is_non_overlapping_and_dense() ? t : t.contiguous();
      Tensor made =
          empty_on_gpu(dense.sizes(), dense.strides(), narrows ? given[0].gpu.scalar_type() : t.scalar_type());
      if (!hollow) on_host(made).copy_(dense);
      return made;
    };
    auto& value = (*stack)[i];
    if (value.isTensor())
      value = restore(value.toTensor());
    else if (value.isTensorList()) {
      auto list = value.toTensorVector();
      for (auto& t : list) t = restore(t);
      value = list;
    }
  }
}

static void same_on_any_device(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// can_use_mem_efficient_attention for sm_75. Flash and cuDNN attention need sm_80.
static int64_t choose_attention(const Tensor& q, const Tensor& k, const Tensor& v, const std::optional<Tensor>& mask,
                                double dropout, bool causal, std::optional<double>, bool gqa) {
  sdp::sdp_params p{q, k, v, mask, dropout, causal, gqa};
  const int alignment = q.scalar_type() == kHalf ? 8 : 1;
  bool fused = sdp::check_runtime_disabled_mem_efficient(p, false) && sdp::check_tensor_shapes(p, false) &&
               (q.scalar_type() == kHalf || q.scalar_type() == kFloat) && q.size(-1) == k.size(-1) &&
               q.size(-1) % alignment == 0 && v.size(-1) % alignment == 0 &&
               sdp::check_nonzero_sequence_lengths_dense(p, false) &&
               sdp::check_last_dim_stride_equals_1_dense<false>(p, false) &&
               sdp::check_batch_size_and_num_heads_dense<false>(p, false);
  if (!fused)
    fault(c10::str("quadratic attention: ", q.scalar_type(), " query ", q.sizes(), " strides ", q.strides(), ", key ",
                   k.sizes(), " strides ", k.strides(), ", mask strides ", mask ? mask->strides() : IntArrayRef()));
  return int64_t(fused ? sdp::SDPBackend::efficient_attention : sdp::SDPBackend::math);
}

static torch::Library* library(const string& space) {
  return new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
}

extern "C" {
void sim_adopt(const char* space, const char* name, int is_layout) {
  library(space)->impl(name, is_layout ? torch::CppFunction::makeFromBoxedFunction<same_on_any_device>()
                                       : torch::CppFunction::makeFromBoxedFunction<kernel>());
}

void sim_compiles(const char* name, int inputs) { compiled_at_run_time[name] = Inputs(inputs); }

void sim_install(const char* faults_path) {
  faults_file = faults_path;
  new (const_cast<CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;  // torch has cached the absent ones.
  c10::impl::DeviceGuardImplRegistrar(kCUDA, new Guard);
  c10::SetAllocator(kCUDA, &gpu_allocator, 255);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  using std::optional;
  auto* aten = library("aten");
  aten->impl("copy_", copy_kernel);
  aten->impl("empty.memory_format",
             [](IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>, optional<Device>, optional<bool>,
                optional<MemoryFormat> format) -> Tensor {
               return at::detail::empty_generic(sizes, &gpu_allocator, DispatchKeySet(DispatchKey::CUDA),
                                                c10::dtype_or_default(dtype), format);
             });
  aten->impl("empty_strided",
             [](IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype, optional<Layout>, optional<Device>,
                optional<bool>) { return empty_on_gpu(sizes, strides, c10::dtype_or_default(dtype)); });
}

const char* sim_counts() {
  static string text;
  LOCK;
  text.clear();
  for (auto& [name, n] : counts) text += name + "\t" + std::to_string(n) + "\n";
  counts.clear();
  return text.c_str();
}

int64_t sim_ask(const char* question, int64_t a, int64_t b, int64_t c) {
  const string q = question;
  if (q == "synchronize") return synchronize(a, "stream"), 0;
  LOCK;
  if (q == "hollow") return hollow = a;
  if (q == "limit") return limit = a;
  if (q == "set capacity") return capacity = a;
  if (q == "registered") return registered.size();
  if (q == "reset peak") return peak = allocated;
  if (q == "set stream") return std::exchange(stream, a);
  if (q == "wait") return awaited[a][b] = std::max(awaited[a][b], c);
  if (q == "record") return ((c10::StorageImpl*)a)->data_ptr().cast_context<Block>(release)->recorded[b] = true;
  if (q == "register") return pinned[(char*)a] = b, registered.insert((char*)a), 0;
  if (q == "unregister") return pinned.erase((char*)a), registered.erase((char*)a), 0;
  if (q == "clear trace") return history.clear(), 0;
  return std::map<string, int64_t>{{"allocated", allocated},        {"peak", peak},
                                   {"pinned", pinned_bytes},        {"stream", stream},
                                   {"issued", issued[a]},           {"trace", (int64_t)history.data()},
                                   {"trace length", history.size()}}
      .at(q);
}
}
