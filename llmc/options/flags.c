#include "flags.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"

typedef enum { TEXT, INTEGER, NUMBER, DOUBLE, CHOICE, DEVICE, SIZE, MATRICES, SWITCH, IGNORED } ValueKind;

typedef struct {
    const char *short_name, *long_name;
    ValueKind kind;
    size_t field;
    FlagUse use;
    const char *value; // its name in the help; for a CHOICE, the choices in the order of their enum
    const char *initial, *help;
    int least; // for an INTEGER
} Flag;

#define FIELD(name) offsetof(Options, name)
#define SECTION(title) {.help = (title)} // a heading in the help: it has no name, so nothing else finds it
// clang-format off
static const Flag flags[] = {
    SECTION("Data and model"),
    {"-i", "--train-data", TEXT, FIELD(files.train_data), LOCAL, "GLOB", NULL, "training shards (" DEFAULT_TRAIN_DATA ")", 0},
    {"-j", "--val-data", TEXT, FIELD(files.val_data), LOCAL, "GLOB", NULL, "validation shards (none, or without -i, " DEFAULT_VAL_DATA ")", 0},
    {NULL, "--headerless", SWITCH, FIELD(headerless), LOCAL, "", NULL, "shards may be bare uint16 tokens, as nanoGPT's are", 0},
    {NULL, "--tokenizer", TEXT, FIELD(files.tokenizer), LOCAL, "FILE", NULL, "for prompts and samples (tokenizer.bin beside the shards or the model, or " DEFAULT_TOKENIZER ")", 0},
    {"-e", "--model", TEXT, FIELD(files.model), LOCAL, "MODEL", NULL, "a .bin or .safetensors file, or a new model's descriptor: d12, or layers=4,channels=256,heads=4 (" DEFAULT_MODEL ")", 0},
    {NULL, "--task", CHOICE, FIELD(task), DECIDES, TASK_NAMES, "text", "what to learn: the pair tasks train embeddings, and dpo and orpo train on preferences", 0},
    {NULL, "--pooling", CHOICE, FIELD(pooling), DECIDES, POOLING_NAMES, "mean", "a text's embedding is the mean over its tokens, or its first or last token's", 0},
    SECTION("LoRA"),
    {NULL, "--lora", INTEGER, FIELD(lora.rank), LOCAL, "RANK", NULL, "freeze the model, and train LoRA adapters of this rank (none, or those of -e)", 0},
    {NULL, "--lora-alpha", NUMBER, FIELD(lora.alpha), LOCAL, "X", NULL, "adapters are scaled by alpha / rank (the rank)", 0},
    {NULL, "--lora-targets", MATRICES, FIELD(lora.targets), LOCAL, "NAMES", NULL, "the matrices to adapt, such as q_proj,v_proj (all-linear)", 0},
    {NULL, "--base-bits", CHOICE, FIELD(lora.in_nf4), LOCAL, "16|4", NULL, "4 keeps frozen matrices in 4-bit NF4; needs --lora, or -x 0 with no -o (16, which keeps them in --precision)", 0},
    {NULL, "--base", TEXT, FIELD(base), LOCAL, "FILE", NULL, "the base model, if -e is a file of adapters (the one in their run)", 0},
    SECTION("Saving and resuming"),
    {"-o", "--output", TEXT, FIELD(output), LOCAL, "DIR", NULL, "folder for the final model, checkpoints and main.log", 0},
    {"-n", "--checkpoint-every", INTEGER, FIELD(checkpoint_every), AGREED, "N", "0", "steps between checkpoints; 0 is none", 0},
    {"-nk", "--keep-checkpoints", INTEGER, FIELD(keep_checkpoints), LOCAL, "N", "0", "how many of the latest checkpoints to keep; 0 is all", 0},
    {"-nm", "--keep-every", INTEGER, FIELD(keep_every), LOCAL, "N", "0", "also keep the checkpoint of every Nth step", 0},
    {"-y", "--resume", CHOICE, FIELD(resume), AGREED, "0|1", "0", "1 resumes from the latest checkpoint, if there is one", 0},
    {NULL, "--save-masters", SWITCH, FIELD(save_masters), AGREED, "", NULL, "in bf16, save models from the fp32 master weights, so that no small update is rounded away", 0},
    {NULL, "--keep-best", SWITCH, FIELD(keep_best), AGREED, "", NULL, "keep the model with the lowest validation loss as best.bin", 0},
    SECTION("Batch and length"),
    {"-b", "--batch-size", INTEGER, FIELD(B), DECIDES, "N", "4", "sequences in a batch; for tasks on pairs, the pairs in all ranks' batches together", 1},
    {"-t", "--seq-len", INTEGER, FIELD(T), DECIDES, "N", NULL, "tokens in a sequence (1024, or a shorter context)", 1},
    {NULL, "--pack", INTEGER, FIELD(pack), DECIDES, "N", NULL, "pack chats into rows of this many tokens; a longer chat gets a row to itself (-t)", 1},
    {"-d", "--tokens-per-step", INTEGER, FIELD(tokens_per_step), DECIDES, "N", "-1", "tokens in a step, over which gradients accumulate; -1 is one batch", -1},
    {"-x", "--steps", INTEGER, FIELD(steps), DECIDES, "N", "-1", "training steps; -1 is one epoch, 0 only evaluates", -1},
    {NULL, "--epochs", NUMBER, FIELD(epochs), LOCAL, "X", NULL, "epochs to train for, in place of -x", 0},
    {NULL, "--stop-at", INTEGER, FIELD(stop_at), AGREED, "N", NULL, "save and stop after this step, on the schedule of the whole run", 1},
    {NULL, "--earlier-steps", TEXT, FIELD(earlier_steps), LOCAL, "STEP:N,...", NULL, "for a run that was made longer: -x was N until STEP, so the learning rate does not jump", 0},
    SECTION("Learning"),
    {"-k", "--schedule", CHOICE, FIELD(schedule.kind), DECIDES, "cosine|linear|constant|wsd", "cosine", "learning-rate schedule", 0},
    {"-l", "--learning-rate", NUMBER, FIELD(schedule.peak), DECIDES, "X", "3e-4", "peak learning rate", 0},
    {"-u", "--warmup", INTEGER, FIELD(schedule.warmup_steps), DECIDES, "N", "0", "warm-up steps", 0},
    {"-q", "--final-lr-fraction", NUMBER, FIELD(schedule.final_fraction), DECIDES, "X", "1", "final learning rate as a fraction of the peak", 0},
    {"-c", "--weight-decay", NUMBER, FIELD(weight_decay), DECIDES, "X", "0", "weight decay, on matrices", 0},
    {NULL, "--beta2", DOUBLE, FIELD(beta2), DECIDES, "X", "0.95", "Adam's decay rate for its second moment", 0},
    {NULL, "--max-norm", NUMBER, FIELD(max_norm), DECIDES, "X", "1", "clip gradients to this norm; 0 is off", 0},
    {NULL, "--balance", NUMBER, FIELD(balance), DECIDES, "X", "0", "weight of the load-balancing loss, for a mixture of experts", 0},
    {NULL, "--beta", NUMBER, FIELD(beta), DECIDES, "X", "0.1", "for dpo, how close to stay to the starting model; for orpo, the weight of the odds ratio", 0},
    {"-sl", "--skip-loss", NUMBER, FIELD(skip_loss), DECIDES, "Z", "0", "skip an update whose loss has a z-score above this; 0 is off", 0},
    {"-sg", "--skip-norm", NUMBER, FIELD(skip_norm), DECIDES, "Z", "0", "skip an update whose gradient norm has a z-score above this; 0 is off", 0},
    SECTION("Validation"),
    {"-v", "--val-every", INTEGER, FIELD(val_every), AGREED, "N", "20", "steps between validations; 0 is only at the end", 0},
    {"-m", "--val-batches", INTEGER, FIELD(val_batches), DECIDES, "N", NULL, "batches in a validation; -1 is all, 0 is off (20, or all of llmhip prepare's)", -1},
    {NULL, "--patience", INTEGER, FIELD(patience), DECIDES, "N", "0", "end the run after this many validations with no improvement; 0 is never", 0},
    {NULL, "--min-gain", NUMBER, FIELD(min_gain), DECIDES, "X", "0", "a validation improves only if it beats the lowest loss by more than this", 0},
    {"-h", "--eval-hellaswag", CHOICE, FIELD(eval_hellaswag), LOCAL, "0|1", "0", "1 scores HellaSwag at each validation", 0},
    {NULL, "--hellaswag", TEXT, FIELD(files.hellaswag), LOCAL, "FILE", NULL, "HellaSwag's examples (" DEFAULT_HELLASWAG ")", 0},
    SECTION("Samples"),
    {"-s", "--sample-every", INTEGER, FIELD(sample_every), AGREED, "N", "20", "steps between samples; 0 is off", 0},
    {"-g", "--sample-length", INTEGER, FIELD(sample_length), AGREED, "N", "64", "tokens in a sample, counting its start token", 1},
    {NULL, "--prompt", TEXT, FIELD(prompt), LOCAL, "TEXT", NULL, "the text that samples continue (only the start token)", 0},
    {NULL, "--prompt-tokens", TEXT, FIELD(prompt_tokens), LOCAL, "ID,ID,...", NULL, "the prompt as token ids", 0},
    {NULL, "--markers", CHOICE, FIELD(markers_as_text), LOCAL, "token|text", "token", "whether special tokens in --prompt become those tokens or stay plain text", 0},
    {NULL, "--temperature", NUMBER, FIELD(sampling.temperature), LOCAL, "X", "1", "sampling temperature; 0 takes the likeliest token", 0},
    {NULL, "--top-k", INTEGER, FIELD(sampling.top_k), LOCAL, "N", "0", "sample among this many likeliest tokens; 0 is all", 0},
    {NULL, "--top-p", NUMBER, FIELD(sampling.top_p), LOCAL, "X", "1", "sample among the likeliest tokens whose probabilities add up to this", 0},
    SECTION("For programs that drive the trainer, such as llmhip"),
    {NULL, "--stream", SWITCH, FIELD(stream), LOCAL, "", NULL, "with --json, print each token as it is generated", 0},
    {NULL, "--converse", SWITCH, FIELD(converse), LOCAL, "", NULL, "with --json and -x 0, reply to each line of token ids on standard input", 0},
    {NULL, "--prompts", INTEGER, FIELD(prompts), LOCAL, "N", NULL, "with --converse, take the lines as separate prompts, and answer this many at a time, or fewer to fit", 1},
    {NULL, "--stop-tokens", TEXT, FIELD(stop_tokens), LOCAL, "ID,ID,...", NULL, "tokens that end a reply under --converse", 0},
    {NULL, "--embed", SWITCH, FIELD(embed), LOCAL, "", NULL, "with --json, print an embedding for each line of token ids on standard input", 0},
    {NULL, "--weights", TEXT, FIELD(weights), LOCAL, "PIPE", NULL, "with -x 0 and no -o, read the weights from this pipe; -e or --base must be a descriptor", 0},
    {NULL, "--stored-in-bf16", SWITCH, FIELD(stored_in_bf16), LOCAL, "", NULL, "for --plan and --weights: the descriptor's matrices are stored in bf16, as a CPU keeps them when frozen", 0},
    {NULL, "--tensors", SWITCH, FIELD(tensors), LOCAL, "", NULL, "print the tensors of a descriptor, or with --lora its adapters, as JSON, and exit", 0},
    {NULL, "--count-rows", SWITCH, FIELD(count_rows), LOCAL, "", NULL, "read lines of LENGTH COUNT, print how many rows of -t tokens those records pack into, and exit", 0},
    SECTION("Output and debugging"),
    {"-a", "--overfit", CHOICE, FIELD(overfit), DECIDES, "0|1", "0", "1 trains on the start of the -j data, or else of -i, at every step", 0},
    {NULL, "--json", SWITCH, FIELD(json), LOCAL, "", NULL, "print JSON, one object on each line", 0},
    {NULL, "--dump-state", TEXT, FIELD(dump_state), LOCAL, "FILE", NULL, "write the first step's logits, loss and gradients", 0},
    {NULL, "--profile", SWITCH, FIELD(profile), LOCAL, "", NULL, "print each operation's time, FLOP/s and bytes/s", 0},
    {NULL, "--roofline", SWITCH, FIELD(roofline), LOCAL, "", NULL, "estimate the shortest possible step on each known card, and exit", 0},
    {NULL, "--self-test", SWITCH, FIELD(self_test), LOCAL, "", NULL, "check every GPU kernel against the CPU, and exit", 0},
    {"-lg", "--gpu-status-every", INTEGER, FIELD(gpu_status_every), LOCAL, "N", "-1", "steps between lines of an AMD GPU's load, power and heat", -1},
    SECTION("Memory"),
    {"-r", "--recompute", CHOICE, FIELD(recompute), LOCAL, "0|1|2|3", NULL, "what the backward pass recomputes: 0 nothing, 1 GELU or SiLU, 2 layer norms too, 3 whole blocks (1, or more to fit)", 0},
    {NULL, "--keep-blocks", INTEGER, FIELD(kept_blocks), LOCAL, "N", NULL, "blocks that -r 3 does not recompute (as many as fit, or 0 if -r is given)", 0},
    {NULL, "--slice", INTEGER, FIELD(slice), RECORDED, "N", NULL, "sequences in a micro-batch (a batch, several on a GPU, or fewer to fit)", 1},
    {NULL, "--head-chunk", INTEGER, FIELD(head_rows), RECORDED, "N", NULL, "tokens whose logits are computed at a time (up to 4096, or fewer to fit)", 1},
    {NULL, "--offload", CHOICE, FIELD(offload), LOCAL, "0|1|2", NULL, "1 keeps a GPU's optimizer state in host memory, 2 blocks' inputs too (0, or more to fit)", 0},
    {NULL, "--host-tables", CHOICE, FIELD(host_tables), LOCAL, "0|1", NULL, "1 leaves frozen embedding tables in host memory (0, or 1 to fit)", 0},
    {NULL, "--shard-blocks", INTEGER, FIELD(shard_blocks), AGREED, "N", NULL, "blocks whose frozen weights are split among the ranks (0, or more to fit)", 0},
    {NULL, "--stream-blocks", INTEGER, FIELD(stream_blocks), AGREED, "N", NULL, "blocks whose frozen weights are streamed from host memory (0, or more to fit)", 0},
    {NULL, "--memory", SIZE, FIELD(memory), LOCAL, "SIZE", NULL, "use at most this much device memory, as in 8GiB", 0},
    {NULL, "--plan", SWITCH, FIELD(plan), LOCAL, "", NULL, "print the memory plan and exit; with --memory, for any card", 0},
    SECTION("Device, optimizer and seed"),
    {NULL, "--device", DEVICE, FIELD(device), LOCAL, "auto|cpu|gpu|gpu:N", "auto", "where to train", 0},
    {NULL, "--precision", CHOICE, FIELD(precision), DECIDES, "fp32|bf16|auto", NULL, "auto is the faster of the two (bf16 on a GPU, fp32 on the CPU)", 0},
    {NULL, "--optimizer", CHOICE, FIELD(optimizer), DECIDES, "adamw|muon|adamw8", "adamw", "muon uses Muon for the blocks' matrices and AdamW for the rest; adamw8 keeps 8-bit moments", 0},
    {NULL, "--seed", INTEGER, FIELD(seed), DECIDES, "N", "42", "random seed for initial weights, data order and samples", 0},
    {NULL, "--threads", INTEGER, FIELD(threads), LOCAL, "N", "0", "CPU threads; 0 is one for each core", 0},
    SECTION("Several GPUs, with one process (a rank) for each"),
    {"-z", "--zero-stage", INTEGER, FIELD(zero_stage), LOCAL, "0|1", "0", "1 divides the optimizer state among the ranks", INT_MIN},
    {"-pi", "--rendezvous", CHOICE, FIELD(meeting.kind), LOCAL, "mpi|tcp|fs", "mpi", "how ranks find each other", 0},
    {"-pn", "--ranks", INTEGER, FIELD(meeting.count), LOCAL, "N", NULL, "for tcp and fs, the number of ranks; 1 always runs alone (the launcher's number)", 1},
    {"-pr", "--rank", INTEGER, FIELD(meeting.rank), LOCAL, "N", NULL, "this process's rank (the launcher's number, or 0)", 0},
    {"-pg", "--gpus-per-node", INTEGER, FIELD(meeting.per_machine), LOCAL, "N", NULL, "ranks on each machine (the launcher's number, or 8)", 1},
    {"-ps", "--server", TEXT, FIELD(meeting.address), LOCAL, "ADDRESS", "", "for tcp, rank 0's IP address", 0},
    {NULL, "--port", INTEGER, FIELD(meeting.port), LOCAL, "N", "12345", "for tcp, rank 0's port", 1},
    {"-pf", "--rendezvous-folder", TEXT, FIELD(meeting.folder), LOCAL, "DIR", "", "for fs, a folder that all ranks share", 0},
    {NULL, "--collectives", CHOICE, FIELD(meeting.engine), LOCAL, "auto|rccl|mpi", "auto", "what carries gradients: RCCL or NCCL for GPUs, else MPI", 0},
    {NULL, "--timeout", INTEGER, FIELD(meeting.timeout), LOCAL, "SECONDS", NULL, "how long to wait for other ranks (60 at the start, then 600)", 1},
    SECTION("Accepted so that llm.c's commands work"),
    {"-w", "--master-weights", CHOICE, FIELD(master_weights), LOCAL, "0|1", "1", "ignored: master weights are always kept", 0},
    {"-f", "--tf32", IGNORED, 0, LOCAL, "N", NULL, "ignored: there is no TF32 here", 0},
    {"-ge", "--gelu-fusion", IGNORED, 0, LOCAL, "N", NULL, "ignored: GELU is fused wherever that is faster", 0},
};
// clang-format on

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

static bool same(const char *a, const char *b) { return a && strcmp(a, b) == 0; }

static size_t parse_size(const char *flag, const char *text) {
    static const struct {
        const char *name;
        double bytes;
    } units[] = {{"B", 1},        {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30},
                 {"TiB", 0x1p40}, {"kB", 1e3},     {"MB", 1e6},     {"GB", 1e9},
                 {"TB", 1e12},    {"K", 0x1p10},   {"M", 0x1p20},   {"G", 0x1p30}};
    char *end;
    double number = strtod(text, &end);
    for (int i = 0; i < COUNT(units); i++) {
        double bytes = number * units[i].bytes;
        if (strcasecmp(end + (*end == ' '), units[i].name) == 0 && bytes >= 1 && bytes < 0x1p60)
            return (size_t)bytes;
    }
    fail(EXIT_USAGE, "%s %s: expected a size with its unit, such as 8GiB, 12GB or 500MiB.", flag, text);
}

static DeviceChoice parse_device(const char *flag, const char *text, const char *choices) {
    if (strncmp(text, "gpu:", 4) == 0)
        return (DeviceChoice){DEVICE_GPU, parse_integer("--device gpu:", text + 4, 0, 1023)};
    return (DeviceChoice){parse_choice(flag, text, choices), UNSET};
}

static void set(Options *options, const Flag *flag, const char *name, const char *text) {
    void *field = (char *)options + flag->field;
    switch (flag->kind) {
    case TEXT: *(const char **)field = text; break;
    case INTEGER: *(int *)field = parse_integer(name, text, flag->least, INT_MAX); break;
    case NUMBER: *(float *)field = parse_number(name, text); break;
    case DOUBLE: parse_number(name, text), *(double *)field = strtod(text, NULL); break;
    case CHOICE: *(int *)field = parse_choice(name, text, flag->value); break;
    case DEVICE: *(DeviceChoice *)field = parse_device(name, text, flag->value); break;
    case SIZE: *(size_t *)field = parse_size(name, text); break;
    case MATRICES: *(LoraTargets *)field = parse_lora_targets(name, text); break;
    case SWITCH: *(int *)field = 1; break;
    case IGNORED: break;
    }
}

static void print_help(void) {
    puts("Trains a language model. With no arguments it fine-tunes GPT-2 124M on Tiny Shakespeare if those\n"
         "files are here, and otherwise trains a small model on built-in text. Defaults are in "
         "parentheses.");
    for (const Flag *flag = flags; flag < flags + COUNT(flags); flag++) {
        if (!flag->long_name) {
            printf("\n%s:\n", flag->help);
            continue;
        }
        int width =
            printf("  %-3s %s %s", flag->short_name ? flag->short_name : "", flag->long_name, flag->value);
        printf("%*s%s", width < 36 ? 36 - width : 2, "", flag->help);
        if (flag->initial && *flag->initial) printf(" (%s)", flag->initial);
        putchar('\n');
    }
    puts("\nExit status: 0 done, 1 bad input or a failed run, 2 usage, 3 unusable device or nothing fits;\n"
         "128 and the signal's number after saving on a signal.");
}

static const Flag *find_flag(const char *name) {
    for (const Flag *flag = flags; flag < flags + COUNT(flags); flag++)
        if (same(flag->short_name, name) || same(flag->long_name, name)) return flag;
    fail(EXIT_USAGE, "%s: no such flag. --help lists them.", name);
}

void flags_apply(Options *options, int count, char **arguments) {
    for (int i = 0; i < count; i++) {
        const char *name = arguments[i], *text = i + 1 < count ? arguments[i + 1] : NULL;
        if (same(name, "--help") || (same(name, "-h") && (!text || text[0] == '-'))) {
            print_help();
            exit(0);
        }
        const Flag *flag = find_flag(name);
        bool takes_value = flag->kind != SWITCH;
        if (takes_value && !text) fail(EXIT_USAGE, "%s: needs a value. --help lists the flags.", name);
        set(options, flag, name, text);
        options->has_llm_c_flag |= flag->short_name != NULL;
        i += takes_value;
    }
}

Options flags_defaults(void) {
    Options defaults = {.T = UNSET,
                        .lora = {UNSET, UNSET, .in_nf4 = UNSET},
                        .val_batches = NOT_GIVEN,
                        .precision = UNSET,
                        .slice = UNSET,
                        .head_rows = UNSET,
                        .recompute = UNSET,
                        .kept_blocks = UNSET,
                        .offload = UNSET,
                        .shard_blocks = UNSET,
                        .stream_blocks = UNSET,
                        .host_tables = UNSET,
                        .meeting = {.rank = UNSET, .count = UNSET, .per_machine = UNSET, .timeout = UNSET}};
    for (const Flag *flag = flags; flag < flags + COUNT(flags); flag++)
        if (flag->initial) set(&defaults, flag, flag->long_name, flag->initial);
    return defaults;
}

// ---- As lines of "name=value"

static const char *name_of(const Flag *flag) { return flag->short_name ? flag->short_name : flag->long_name; }

char *flags_spell(const Options *options, FlagUse use) {
    Text text;
    text_begin(&text);
    for (const Flag *flag = flags; flag < flags + COUNT(flags); flag++) {
        if (!(flag->use & use)) continue;
        const void *field = (const char *)options + flag->field;
        fprintf(text.stream, "%s=", name_of(flag));
        if (flag->kind == CHOICE)
            print_choice(text.stream, *(const int *)field, flag->value);
        else if (flag->kind == NUMBER || flag->kind == DOUBLE)
            fprintf(text.stream, "%.7g",
                    flag->kind == NUMBER ? *(const float *)field : *(const double *)field);
        else
            fprintf(text.stream, "%d", *(const int *)field);
        fputc('\n', text.stream);
    }
    return text_end(&text);
}

Options flags_chosen_in(const char *lines) {
    Options options = flags_defaults();
    char *copy = format_text("%s", lines);
    for (char *rest = copy; rest;) {
        char *value = strsep(&rest, "\n"), *name = strsep(&value, "=");
        for (const Flag *flag = flags; value && flag < flags + COUNT(flags); flag++)
            if (flag->kind == CHOICE && same(name_of(flag), name)) set(&options, flag, name, value);
    }
    free(copy);
    return options;
}
