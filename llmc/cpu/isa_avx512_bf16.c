// The linear layers again, for CPUs that multiply bf16 at twice the rate: Zen 4 and later. As under PyTorch's
// autocast, operands are rounded on their way in, and sums and all tensors stay in fp32.
#include "isa.h"

#ifdef __AVX512BF16__
#include "avx512.h"

#define MULTIPLY_ADD(sum, word, words)                                                                       \
    _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(word), (__m512bh)(words))
#define PANELS "panels_bf16.h"
#include "adapter.h"

bool use_bf16_products(Backend *backend) {
    backend->linear_forward = linear_forward;
    backend->linear_backward_input = linear_backward_input;
    backend->linear_backward_weight = linear_backward_weight;
    backend->adapter_forward = adapter_forward;
    backend->adapter_backward = adapter_backward;
    return true;
}
#else
bool use_bf16_products(Backend *backend) {
    (void)backend;
    return false;
}
#endif
