#include "schedule.h"

#include <math.h>

static float progress(int step, int start, int end) { return (float)(step - start) / (float)(end - start); }

// The share of the way from the final rate up to the peak, after warm-up.
static float height(const Schedule *schedule, int step, int steps) {
    if (schedule->kind == SCHEDULE_WSD) {
        int decay_start = (int)(0.8f * (float)steps);
        return step < decay_start ? 1 : 1 - sqrtf(progress(step, decay_start, steps));
    }
    float x = progress(step, schedule->warmup_steps, steps);
    return schedule->kind == SCHEDULE_LINEAR ? 1 - x : (1 + cosf((float)M_PI * x)) / 2;
}

float learning_rate(const Schedule *schedule, int step, int steps) {
    if (schedule->kind == SCHEDULE_CONSTANT) return schedule->peak;
    if (step < schedule->warmup_steps) return schedule->peak * progress(step + 1, 0, schedule->warmup_steps);
    float final = schedule->peak * schedule->final_fraction;
    return final + (schedule->peak - final) * height(schedule, step, steps);
}
