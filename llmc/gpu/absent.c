// Takes the GPU back end's place in a binary built without one.
#include "../ops.h"

const Backend *gpu_open(int index, Precision precision) {
    (void)index, (void)precision;
    return NULL;
}
