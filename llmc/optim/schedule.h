// The learning rate at each step.
#pragma once

typedef enum { SCHEDULE_COSINE, SCHEDULE_LINEAR, SCHEDULE_CONSTANT, SCHEDULE_WSD } ScheduleKind;

typedef struct {
    int kind; // a ScheduleKind
    float peak, final_fraction;
    int warmup_steps;
    int start;    // the step at which the run's length last changed,
    float fallen; // and how far the rate had come by then, from 0 at the peak to 1 at the final rate
} Schedule;

// Until `step` the run was to have `steps`. From there on, the rate goes on from where that left it.
void schedule_change_length(Schedule *schedule, int step, int steps);

// For `step` from 0 to steps - 1.
float learning_rate(const Schedule *schedule, int step, int steps);
