#include "roofline.h"

#include <stdlib.h>

#include "../base/fail.h"
#include "plan.h"
#include "profile.h"

int roofline_print(Job *job, const Options *options, Step *step) {
    Device device = device_open(options);
    device.ops = profile_wrap(device.ops);
    int count = job->B * job->T + 1;
    unsigned char *text = host_allocate((size_t)count, 1);
    Shards shards = shards_of_text(text, count);
    shards.is_one_text = false; // so that its one batch comes again and again
    job->train = loader_open(
        shards, (LoaderSettings){job->B, job->T, job->config.V, .ranks = 1, job->batches_per_step});

    Trainer trainer;
    plan_and_allocate(&trainer, &device, job, options);
    profile_begin_step();
    step(&trainer.optimizer, job);
    profile_end_step();
    profile_report_rooflines(job->tokens_per_step);
    trainer_free(&trainer);
    job_close(job);
    free(text);
    return 0;
}
