"""The operations whose CUDA kernel torch does not ship, but compiles with NVRTC at their first use ("jiterator").

That compiler is reported to fail where CUDA 12 and 13 libraries are both installed, so no step may need it. To renew
the lists, search torch's aten/src/ATen/native/cuda for `jiterator_stringify`. The installed
torch/include/ATen/native/cuda/Math.cuh has the functions of real numbers.
"""

ALWAYS = """
    exp2 erfc erfinv sinc lgamma digamma polygamma i0 gcd lcm prod kaiser_window
    special_ndtri special_log_ndtr special_zeta special_entr special_erfcx special_i0e special_i1 special_i1e
    special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 special_spherical_bessel_j0
    special_modified_bessel_i0 special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1
    special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1
    special_chebyshev_polynomial_t special_chebyshev_polynomial_u
    special_chebyshev_polynomial_v special_chebyshev_polynomial_w
    special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u
    special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w
    special_hermite_polynomial_h special_hermite_polynomial_he
    special_laguerre_polynomial_l special_legendre_polynomial_p
"""

# Adding, multiplying and dividing complex64 numbers is shipped, and so is `polar`. Rotary embeddings need no more.
FOR_COMPLEX_NUMBERS = """
    abs angle sgn neg exp log log2 log10 sqrt rsqrt sin cos tan sinh cosh tanh atan atanh sigmoid
    sigmoid_backward tanh_backward addcmul addcdiv lerp logaddexp nansum logical_and logical_or logical_xor
"""

FOR_COMPLEX32 = "mul div pow sum conj_physical"
