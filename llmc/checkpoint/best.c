#include "best.h"

#include <math.h>
#include <stdlib.h>

#include "../base/fail.h"
#include "../base/paths.h"
#include "../ranks/ranks.h"
#include "../report/report.h"
#include "checkpoint.h"

typedef struct {
    Trainer *trainer;
    const Base *base;
    RunPath path;
    Score score;
} Best;

static void load(void *context) {
    Best *best = context;
    ModelFile file = model_file_open(best->path.text);
    model_file_close(&file);
    best->score = file.score;
    const Config *config = &best->trainer->model.config;
    Lora lora = best->base->lora;
    bool suits = file.lora.rank == lora.rank && file.lora.alpha == lora.alpha &&
                 file.lora.targets == lora.targets && file.base_checksum == best->base->checksum &&
                 (lora.rank ? config_equal_but_for_padding : config_equal)(&file.config, config);
    if (!suits || !(file.score.step || file.score.loss))
        fail(EXIT_BAD_INPUT, "%s: is not a best model that this run saved.", best->path.text);
    model_file_read(best->path.text, state_store_weights, &best->trainer->optimizer);
}

// Only rank 0 is sure to have the file.
static bool load_on_all_ranks(Best *best) {
    double loaded = 0;
    if (ranks.rank == 0 && path_exists(best->path.text)) {
        char *damage = attempt(load, best);
        loaded = !damage;
        if (damage) warn("%s This run will choose its best model again.", damage);
        if (damage) run_folder_set_aside(best->path, "it cannot be used");
        free(damage);
    }
    ranks_sum(&loaded, 1);
    if (!loaded || ranks.count == 1) return loaded != 0;
    const Model *model = &best->trainer->model;
    collectives->begin();
    collectives->broadcast(model->weights, bytes_of(model, model->tensors.parameters), 0);
    collectives->end();
    collectives->join();
    return true;
}

bool best_review(const RunFolder *folder, Trainer *trainer, Job *job) {
    Best best = {.trainer = trainer, .base = &job->base, .path = run_folder_best(folder)};
    if (!job->options->keep_best) {
        if (ranks.rank == 0 && job->steps > job->first_step)
            run_folder_set_aside(best.path, "this run no longer keeps its best model (--keep-best)");
        return false;
    }
    if (!load_on_all_ranks(&best)) return true;
    float loss = (float)job->task.objective->validate(&job->task, &trainer->model).loss;
    bool is_untrained = best.score.step == 0; // as release f72fa16 could leave it
    job->best_loss = isfinite(loss) && !is_untrained ? loss : INFINITY;
    bool has_changed = ranks.rank == 0 && loss != best.score.loss;
    if (has_changed) {
        model_file_rescore(best.path.text, (Score){best.score.step, loss});
        report_note("%s, from step %d, had a validation loss of %.4f, and now scores %.4f.", best.path.text,
                    best.score.step, best.score.loss, loss);
    }
    double may_be_beaten = has_changed || (ranks.rank == 0 && is_untrained);
    ranks_sum(&may_be_beaten, 1);
    return may_be_beaten != 0;
}

void best_save_if_better(const RunFolder *folder, const Trainer *trainer, Job *job, int step, double loss) {
    double is_better = ranks.rank == 0 && step != 0 && (float)loss < job->best_loss;
    ranks_sum(&is_better, 1);
    if (!is_better) return;
    RunPath path = run_folder_best(folder);
    job->best_loss = (float)loss;
    save_model(trainer, job, path.text, step, (Score){step, (float)loss});
    if (ranks.rank == 0) report_best(path.text, step, loss);
}
