#include "sampler.h"

#include <math.h>

int sample_token(const float *logits, int V, float temperature, float coin) {
    int likeliest = 0;
    float largest = logits[0]; // GPT-2's logits reach -110, where expf alone gives 0
    for (int i = 1; i < V; i++)
        if (logits[i] > largest) largest = logits[i], likeliest = i;
    if (temperature == 0) return likeliest;
    double total = 0, cumulative = 0;
    for (int i = 0; i < V; i++) total += expf((logits[i] - largest) / temperature);
    for (int i = 0; i < V; i++) {
        cumulative += expf((logits[i] - largest) / temperature);
        if (cumulative > coin * total) return i;
    }
    return V - 1;
}
