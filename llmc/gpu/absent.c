// Takes the GPU back end's place in a binary built without one.
#include "../device.h"

const char *const no_gpu_reason = "this binary was built without GPU code";

const Backend *gpu_open(int index, Precision precision) {
    (void)index, (void)precision;
    return NULL;
}
