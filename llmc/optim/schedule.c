#include "schedule.h"

#include <math.h>

static float progress(int step, int start, int end) { return (float)(step - start) / (float)(end - start); }

// The share of the way from the final rate up to the peak, after warm-up.
static float height(const Schedule *schedule, int step, int steps) {
    int start = schedule->kind == SCHEDULE_WSD ? (int)(0.8f * (float)steps) : schedule->warmup_steps;
    if (start < schedule->start) start = schedule->start;
    float top = 1 - schedule->fallen;
    if (step <= start) return top;
    if (step >= steps) return 0;
    float x = progress(step, start, steps);
    switch (schedule->kind) {
    case SCHEDULE_WSD: return top * (1 - sqrtf(x));
    case SCHEDULE_LINEAR: return top * (1 - x);
    default: return top * ((1 + cosf((float)M_PI * x)) / 2);
    }
}

void schedule_change_length(Schedule *schedule, int step, int steps) {
    schedule->fallen = 1 - height(schedule, step, steps);
    schedule->start = step;
}

float learning_rate(const Schedule *schedule, int step, int steps) {
    if (schedule->kind == SCHEDULE_CONSTANT) return schedule->peak;
    if (step < schedule->warmup_steps) return schedule->peak * progress(step + 1, 0, schedule->warmup_steps);
    float final = schedule->peak * schedule->final_fraction;
    return final + (schedule->peak - final) * height(schedule, step, steps);
}
