// The learning rate at each step.
#pragma once

typedef enum { SCHEDULE_COSINE, SCHEDULE_LINEAR, SCHEDULE_CONSTANT, SCHEDULE_WSD } ScheduleKind;

typedef struct {
    int kind; // a ScheduleKind
    float peak, final_fraction;
    int warmup_steps;
} Schedule;

// For `step` from 0 to steps - 1.
float learning_rate(const Schedule *schedule, int step, int steps);
