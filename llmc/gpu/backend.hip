// Opens a GPU, moves memory, and fills the table of operations.
#include <string.h>

#include "../fail.h"
#include "launch.h"

#define CHECK(call) check(call, #call)

namespace gpu {

Context context;

static void check(hipError_t status, const char *call) {
    if (status != hipSuccess)
        fail(EXIT_DEVICE, "%s: %s. To train without the GPU, add --device cpu.", call,
             hipGetErrorName(status));
}

void check_launch(hipError_t status, const char *kernel) { check(status, kernel); }

// Uploads pass through pinned memory, so that the host can run ahead of the device.
static constexpr size_t PINNED_BYTES = 16 << 20;
static char *pinned;
static size_t pinned_in_flight;

static void synchronize() {
    CHECK(hipStreamSynchronize(context.stream));
    pinned_in_flight = 0;
}

static void upload(void *device, const void *host, size_t bytes) {
    for (size_t done = 0, piece; done < bytes; done += piece) {
        if (pinned_in_flight == PINNED_BYTES) synchronize();
        piece = min(bytes - done, PINNED_BYTES - pinned_in_flight);
        char *staged = pinned + pinned_in_flight, *to = static_cast<char *>(device) + done;
        memcpy(staged, static_cast<const char *>(host) + done, piece);
        CHECK(hipMemcpyAsync(to, staged, piece, hipMemcpyHostToDevice, context.stream));
        pinned_in_flight += ceil_div(piece, 256) * 256;
    }
}

static void download(void *host, const void *device, size_t bytes) {
    CHECK(hipMemcpyAsync(host, device, bytes, hipMemcpyDeviceToHost, context.stream));
    synchronize();
}

static void *allocate(size_t bytes) {
    void *memory;
    hipError_t status = hipMalloc(&memory, bytes);
    if (status == hipErrorOutOfMemory) return nullptr;
    check(status, "hipMalloc");
    return memory;
}

static void release(void *memory) { CHECK(hipFree(memory)); }
static void zero(void *device, size_t bytes) { CHECK(hipMemsetAsync(device, 0, bytes, context.stream)); }

// Room to cut a weight gradient into enough slices for the largest GPU, and for 256 rows of other partial
// sums.
static size_t workspace_bytes(int C) {
    size_t floats = min<size_t>(size_t(16) * C * C, 10 << 20);
    return max<size_t>(floats, 1024 * size_t(C)) * sizeof(float);
}

static void use_workspace(void *workspace, size_t bytes) {
    context.workspace = static_cast<float *>(workspace);
    context.workspace_floats = bytes / sizeof(float);
}

static Backend make_backend(const char *name, Precision precision) {
    Backend backend = {};
    backend.name = name;
    backend.precision = precision;
    backend.allocate = allocate;
    backend.release = release;
    backend.zero = zero;
    backend.upload = upload;
    backend.download = download;
    backend.workspace_bytes = workspace_bytes;
    backend.use_workspace = use_workspace;
    backend.embedding_forward = embedding_forward;
    backend.embedding_backward = embedding_backward;
    backend.layernorm_forward = layernorm_forward;
    backend.layernorm_backward = layernorm_backward;
    backend.linear_forward = linear_forward;
    backend.linear_backward_input = linear_backward_input;
    backend.linear_backward_weight = linear_backward_weight;
    backend.attention_forward = attention_forward;
    backend.attention_backward = attention_backward;
    backend.cross_entropy = cross_entropy;
    backend.global_norm = global_norm;
    backend.adamw = adamw;
    return backend;
}

} // namespace gpu

extern "C" const Backend *gpu_open(int index, Precision precision) {
    using namespace gpu;
    int count = 0;
    if (hipGetDeviceCount(&count) != hipSuccess || count == 0) return nullptr;
    if (index >= count)
        fail(EXIT_DEVICE, "--device gpu:%d: there are only %d GPUs, counted from 0.", index, count);
    index = max(index, 0);

    static hipDeviceProp_t properties;
    CHECK(hipSetDevice(index));
    CHECK(hipGetDeviceProperties(&properties, index));
    CHECK(hipStreamCreate(&context.stream));
    CHECK(hipHostMalloc(reinterpret_cast<void **>(&pinned), PINNED_BYTES, 0));
    context.precision = precision;
    context.compute_units = properties.multiProcessorCount;

    static Backend backend;
    backend = make_backend(properties.name, precision);
    return &backend;
}
