#include "options.h"

#include <string.h>
#include <unistd.h>

#include "../base/fail.h"
#include "../formats/model_file.h"
#include "flags.h"

static bool same(const char *a, const char *b) { return a && strcmp(a, b) == 0; }

// clang-format off
// Defaults that suit the built-in text. The command line still wins.
static char *demo_arguments[] = {
    "-e", "layers=3,channels=128,heads=2,vocab=257,context=128", "-b", "16", "-x", "600", "--optimizer", "muon",
    "-l", "1e-2", "-u", "40", "-k", "linear", "-q", "0.02", "-c", "0.1", "-v", "120", "-s", "600", "-g", "300",
    "--temperature", "0.6",
};
// clang-format on

static void check_together(const Options *options) {
    if (options->output && !*options->output) fail(EXIT_USAGE, "-o: is empty. Name a folder.");
    if (!options->output && (options->resume || options->keep_best))
        fail(EXIT_USAGE, "%s: needs the run's folder. Name it with -o.",
             options->resume ? "-y 1" : "--keep-best");
    if (options->epochs && options->steps != UNSET)
        fail(EXIT_USAGE, "--epochs and -x: each says how long to train. Leave one out.");
    if (options->prompt && options->prompt_tokens)
        fail(EXIT_USAGE, "--prompt and --prompt-tokens: each gives the whole prompt. Leave one out.");
    if (options->balance && options->slice != UNSET && options->slice != options->B)
        fail(EXIT_USAGE,
             "--slice %d: would change the balancing loss, which is over whole batches. Lower -b instead.",
             options->slice);
    if (options->lora.rank > MAX_RANK)
        fail(EXIT_USAGE, "--lora %d: the rank can be at most %d. 16 suits most jobs.", options->lora.rank,
             MAX_RANK);
    if (options->lora.alpha == 0)
        fail(EXIT_USAGE,
             "--lora-alpha 0: would make the adapters have no effect. Leave it out, or raise it.");
    if (options->converse && (!options->json || options->steps != 0))
        fail(EXIT_USAGE, "--converse: needs --json and -x 0. To talk to a model yourself, use llmhip chat.");
    if (options->prompts > MOST_PROMPTS || (options->prompts && !options->converse))
        fail(EXIT_USAGE, "--prompts %d: needs --converse, and can be at most %d.", options->prompts,
             MOST_PROMPTS);
    if (options->shard_blocks > 0 && options->stream_blocks > options->shard_blocks)
        fail(EXIT_USAGE,
             "--stream-blocks %d: ranks that shard blocks can stream only their shards of those. Raise "
             "--shard-blocks %d, or make it 0.",
             options->stream_blocks, options->shard_blocks);
    if (options->shard_blocks > 0 && options->converse)
        fail(EXIT_USAGE,
             "--shard-blocks: needs all ranks in every forward pass, but --converse runs on one. Use "
             "--stream-blocks.");
    const char *whole_model = options->base ?: options->files.model;
    if (options->weights && (!only_runs_model(options) || !whole_model || is_model_path(whole_model)))
        fail(EXIT_USAGE, "--weights: needs -x 0, no -o, and a descriptor in -e or --base.");
    if (options->stored_in_bf16 && !options->plan && !options->weights)
        fail(EXIT_USAGE, "--stored-in-bf16: is only for --plan and --weights. Otherwise the model file says "
                         "how it is stored.");
    if (options->count_rows && options->T == UNSET)
        fail(EXIT_USAGE, "--count-rows: needs the length of a row. Give -t.");
    if ((float)options->beta2 >= 1)
        fail(EXIT_USAGE, "--beta2 %g: must be below 1. PyTorch's is 0.999.", options->beta2);
    if (options->sampling.top_p > 1)
        fail(EXIT_USAGE, "--top-p %g: is a probability, so it can be at most 1.", options->sampling.top_p);
}

static void settle_task(Options *options) {
    options->objective = objective_of(options->task);
    if (options->embed && options->objective->uses_head) options->objective = &matched_pairs;
    if (!options->objective->shares_batches) return;
    const char *for_text = options->eval_hellaswag ? "-h 1"
                           : options->converse     ? "--converse"
                           : options->roofline     ? "--roofline"
                                                   : NULL;
    if (for_text)
        fail(EXIT_USAGE, "%s: is for predicting tokens, not for %s. Leave it out.", for_text,
             options->objective->uses_head ? "preferences" : "embeddings");
    options->sample_every = 0, options->prompt = options->prompt_tokens = NULL;
    if (options->embed) {
        if (!options->json || options->steps > 0 || options->epochs || options->dump_state)
            fail(EXIT_USAGE, "--embed: needs --json, and trains nothing. To embed text, use llmhip embed.");
        options->steps = options->val_batches = 0, options->meeting.count = 1, options->meeting.rank = UNSET;
    }
    if (options_train(options) && !(options->overfit ? options->files.val_data : options->files.train_data))
        fail(EXIT_USAGE,
             "--task %s: needs shards of pairs. Make them with llmhip prepare, and name them with %s.",
             options->objective->name, options->overfit ? "-j" : "-i");
}

// A roofline is of a plan, for one GPU that has room.
static void settle_roofline(Options *options) {
    if (!options->roofline) return;
    options->plan = true, options->steps = UNSET, options->meeting.count = 1, options->meeting.rank = UNSET;
    options->device.kind = DEVICE_GPU, options->precision = PRECISION_BF16;
    if (!options->memory) options->memory = (size_t)1 << 40;
}

static bool exists(const char *path) { return access(path, F_OK) == 0; }

// The default shards are two halves of one text, so neither goes with shards of the user's.
static void find_default_files(Options *options) {
    Files *files = &options->files;
    files->by_default.model = !files->model, files->by_default.train_data = !files->train_data;
    files->by_default.hellaswag = !files->hellaswag;
    if (!files->model)
        files->model =
            !exists(DEFAULT_MODEL) && exists(DEFAULT_FP32_MODEL) ? DEFAULT_FP32_MODEL : DEFAULT_MODEL;
    if (!files->hellaswag) files->hellaswag = DEFAULT_HELLASWAG;
    bool has_own_val = files->val_data && !same(files->val_data, DEFAULT_VAL_DATA);
    if (!files->train_data && has_own_val && options_train(options) && !options->overfit)
        fail(EXIT_USAGE,
             "-j %s: names only validation shards. Name training shards with -i, or add -x 0 to validate "
             "without training.",
             files->val_data);
    if (!files->train_data && !has_own_val) files->train_data = DEFAULT_TRAIN_DATA;
    if (files->val_data || options->objective->shares_batches) return;
    if (!same(files->train_data, DEFAULT_TRAIN_DATA)) {
        if (options->overfit) files->val_data = files->train_data;
    } else if (options->overfit || exists(DEFAULT_VAL_DATA)) {
        files->val_data = DEFAULT_VAL_DATA;
        files->by_default.val_data = true;
    }
}

Options options_parse(int argc, char **argv) {
    Options options = flags_defaults();
    flags_apply(&options, argc - 1, argv + 1);
    check_together(&options);
    settle_task(&options);
    settle_roofline(&options);
    const Files *files = &options.files;
    bool names_files =
        options.objective->shares_batches || files->model || files->train_data || files->val_data;
    find_default_files(&options);
    if (names_files || (exists(files->model) && exists(files->train_data))) return options;

    Options demo = flags_defaults();
    flags_apply(&demo, sizeof demo_arguments / sizeof *demo_arguments, demo_arguments);
    flags_apply(&demo, argc - 1, argv + 1);
    demo.demo = true, demo.objective = options.objective;
    demo.files.hellaswag = files->hellaswag;
    settle_roofline(&demo);
    if (options.epochs) demo.steps = UNSET;
    if (!demo.prompt && !demo.prompt_tokens) demo.prompt = "The "; // the text has no start token
    demo.has_llm_c_flag = options.has_llm_c_flag;
    return demo;
}
