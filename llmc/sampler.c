#include "sampler.h"

#include <math.h>

int sample_token(const float *logits, int V, float coin) {
    float largest = -INFINITY; // GPT-2's logits reach -110, where expf alone gives 0
    for (int i = 0; i < V; i++) largest = logits[i] > largest ? logits[i] : largest;
    double total = 0, cumulative = 0;
    for (int i = 0; i < V; i++) total += expf(logits[i] - largest);
    for (int i = 0; i < V; i++) {
        cumulative += expf(logits[i] - largest);
        if (cumulative > coin * total) return i;
    }
    return V - 1;
}
