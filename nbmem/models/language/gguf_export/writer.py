"""Writes the GGUF file, a slice of one tensor at a time.

The `gguf` package writes the header and quantizes. It would want each tensor whole, and Gemma 4 has one of 10 GiB in
fp32. So the header is written first, from the shapes alone, and the tensors are then appended here.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from nbmem.models.exporter import ExportedWeights
from nbmem.models.language.architecture import name_of
from nbmem.models.language.gguf_export import templates, vocabulary
from nbmem.models.language.gguf_export.layouts import Conversion, Layout, layout_of
from nbmem.models.language.processor import TextProcessor

_BLOCK_WEIGHTS, _BLOCK_BYTES = gguf.GGML_QUANT_SIZES[Type.Q8_0]
_QUANTIZED_AT_ONCE = 2**19  # In weights. It bounds the temporary copies.


class _Entry(NamedTuple):
    """One tensor of the file."""

    name: str
    shape: Sequence[int]
    slices: Callable[[], Iterable[Tensor]]

    @property
    def type(self) -> Type:
        """Q8_0 for a matrix whose rows are whole blocks. That leaves norms, biases and short convolutions in fp32."""
        return Type.Q8_0 if len(self.shape) == 2 and self.shape[1] % _BLOCK_WEIGHTS == 0 else Type.F32

    @property
    def size_bytes(self) -> int:
        count = math.prod(self.shape)
        return count // _BLOCK_WEIGHTS * _BLOCK_BYTES if self.type == Type.Q8_0 else 4 * count


def write_gguf(file: Path, network: Any, weights: ExportedWeights, processor: TextProcessor, title: str) -> None:
    """Write the text model of a network, which holds no weights itself, with its tokenizer and its chat template."""
    decoder = network.get_decoder()
    layout = layout_of(decoder)
    entries = list(_entries(layout, network, weights))

    writer = gguf.GGUFWriter(file, layout.architecture)
    writer.add_name(title)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    layout.add_keys(writer)
    vision_config = getattr(network.config, "vision_config", None)
    if layout.architecture == "qwen3vl":  # So many early layers take states from llama.cpp's file of the tower.
        writer.add_num_deepstack_layers(len(getattr(vision_config, "deepstack_visual_indexes", ())))
    rows = network.get_input_embeddings().num_embeddings
    writer.add_vocab_size(rows)
    vocabulary.add_vocabulary(writer, processor.tokenizer, rows)
    adds_bos = templates.adds_bos(processor)
    vocabulary.add_special_tokens(writer, processor.tokenizer, processor.stop_ids(), adds_bos=adds_bos)
    if processor.traits.chats or processor.template.own_source:
        writer.add_chat_template(templates.jinja_template(processor.template))
    for entry in entries:
        writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), entry.size_bytes, raw_dtype=entry.type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    with file.open("ab") as stream:
        for entry in entries:
            writer.write_padding(stream, stream.tell())
            for part in _encoded(entry):
                stream.write(part.tobytes())
        writer.write_padding(stream, stream.tell())


def _entries(layout: Layout, network: Any, weights: ExportedWeights) -> Iterator[_Entry]:
    """Yield the tensors of the text model and of its head. Those of a vision or audio tower are left out."""
    for name, tensor in layout.extra_tensors().items():
        yield _held(name, tensor)
    decoder_prefix = name_of(layout.decoder, network) + "."
    head_prefix = name_of(network.get_output_embeddings(), network) + "."
    for stored_name in weights.names:  # A head that is tied to the embedding is not among them, here or in a GGUF.
        if stored_name.startswith(decoder_prefix):
            name = "model." + stored_name.removeprefix(decoder_prefix)
        elif stored_name.startswith(head_prefix):
            name = "lm_head." + stored_name.removeprefix(head_prefix)
        else:
            continue
        yield _stored(layout.gguf_name(name), stored_name, weights, layout.conversion(name))


def _held(name: str, tensor: Tensor) -> _Entry:
    return _Entry(name, tuple(tensor.shape), lambda: [tensor])


def _stored(name: str, stored_name: str, weights: ExportedWeights, convert: Conversion | None) -> _Entry:
    _, shape = weights.spec(stored_name)
    if convert is None:
        return _Entry(name, tuple(shape), lambda: weights.slices(stored_name))
    converted_shape = convert(torch.empty(tuple(shape), device="meta")).shape
    return _Entry(name, tuple(converted_shape), lambda: [convert(weights.read(stored_name).float())])


def _encoded(entry: _Entry) -> Iterator[np.ndarray]:
    """Yield the bytes of a tensor, in parts."""
    for rows in entry.slices():
        for part in rows.reshape(-1).split(_QUANTIZED_AT_ONCE):
            values = part.float().numpy()
            # As one row, because the package makes a call to NumPy for every 16 rows.
            yield gguf.quantize(values[None], Type.Q8_0) if entry.type == Type.Q8_0 else values
