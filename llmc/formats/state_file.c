#include "state_file.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "file.h"

enum { PIECE = 1 << 20, MOST_SETTINGS_BYTES = 1 << 16 };

// llm.c can read version 1, which we write for one rank. In version 2, each rank has one range of parameters.
typedef struct {
    int32_t magic, version, ranks, rank, has_master, shuffled, unused_6[4];
    int32_t step, unused_11[9];
    uint64_t rounding_generators[2], unused_24[3];
    uint64_t shard_position, batch_position, unused_34[3];
    uint32_t additions, settings_bytes; // from here on is ours: additions is 1, where llm.c leaves 0
    uint64_t first, end;
    uint32_t order_checksum, model_checksum;
    Health health;
    Plateau plateau;
    struct {
        uint32_t checksum, count;
    } references[SPLITS];
    uint32_t unused_57[199];
} Header;

typedef struct {
    uint64_t unused;
    int32_t left; // counts down to the next twist of the words
    uint32_t next, words[MERSENNE_WORDS], twist[2];
} StoredMersenne;

_Static_assert(sizeof(Header) == HEADER_BYTES && sizeof(StoredMersenne) == 2520, "llm.c's layouts");

static const char remedy[] = "Restore it from a copy.";

static int arrays_in(const StateRecord *record) { return record->has_master ? 3 : 2; }

// ---- Writing

static void write_order(OutputFile *file, const Order *order) {
    output_write(file, &(uint64_t){(uint64_t)order->count}, sizeof(uint64_t));
    output_write(file, order->items, (size_t)order->count * sizeof *order->items);
}

static void write_cursor(OutputFile *file, const Cursor *cursor) {
    write_order(file, &cursor->shards);
    write_order(file, &cursor->batches);
    int next = cursor->generator.next;
    StoredMersenne stored = {
        .left = MERSENNE_WORDS + 1 - next, .next = (uint32_t)next, .twist = {0, 0x9908b0df}};
    memcpy(stored.words, cursor->generator.words, sizeof stored.words);
    output_write(file, &stored, sizeof stored);
}

void state_file_write(const char *path, const StateRecord *record, StateTransfer *source, void *context) {
    Header header = {
        .magic = MAGIC_OPTIMIZER_STATE,
        .version = record->ranks == 1 ? 1 : 2,
        .ranks = record->ranks,
        .rank = record->rank,
        .has_master = record->has_master,
        .shuffled = record->cursor.shards.count > 0,
        .step = record->step,
        .rounding_generators = {13371337, 13371337}, // we have none, but llm.c's would be stuck at 0
        .shard_position = (uint64_t)record->cursor.shards.position,
        .batch_position = (uint64_t)record->cursor.batches.position,
        .additions = 1,
        .settings_bytes = (uint32_t)strlen(record->settings),
        .first = record->range.first,
        .end = record->range.end,
        .order_checksum = record->order_checksum,
        .model_checksum = record->model_checksum,
        .health = record->health,
        .plateau = record->plateau,
    };
    const Reference *references = record->references;
    for (int split = 0; split < SPLITS; split++) {
        header.references[split].checksum = references[split].checksum;
        header.references[split].count = (uint32_t)references[split].count;
    }
    OutputFile file = output_create(path, MAGIC_OPTIMIZER_STATE, &header, sizeof header);
    float *values = host_allocate(PIECE, sizeof *values);
    for (int array = 0; array < arrays_in(record); array++)
        for (size_t offset = header.first; offset < header.end; offset += PIECE) {
            size_t count = header.end - offset < PIECE ? header.end - offset : PIECE;
            source(context, (StateArray)array, offset, values, count);
            output_write(&file, values, count * sizeof *values);
        }
    free(values);
    if (header.shuffled) write_cursor(&file, &record->cursor);
    output_write(&file, &record->history, sizeof record->history);
    output_write(&file, record->settings, header.settings_bytes);
    for (int split = 0; split < SPLITS; split++)
        if (references[split].count)
            output_write(&file, references[split].margins, (size_t)references[split].count * sizeof(float));
    output_write(&file, &(uint32_t){file.checksum}, sizeof(uint32_t));
    output_finish(&file);
}

// ---- Reading

static void require(const char *path, bool condition, const char *otherwise) {
    if (!condition) fail(EXIT_BAD_INPUT, "%s: is damaged: %s. %s", path, otherwise, remedy);
}

// Whether the file has its size if its arrays have `count` values each. The lists' lengths lie behind them.
static bool has_arrays_of(InputFile *file, const Header *header, const StateRecord *record, size_t count) {
    int64_t offset = (int64_t)(count * sizeof(float)) * arrays_in(record);
    for (int list = 0; list < 2 && header->shuffled; list++) {
        uint64_t length;
        if (offset + (int64_t)sizeof length > file->payload_bytes) return false;
        input_seek(file, offset);
        input_read(file, &length, sizeof length);
        if (length > INT32_MAX) return false;
        offset += (int64_t)(sizeof length + length * sizeof(int32_t));
    }
    if (header->shuffled) offset += sizeof(StoredMersenne);
    if (header->additions) offset += (int64_t)(sizeof(History) + header->settings_bytes + sizeof(uint32_t));
    for (int split = 0; split < SPLITS && header->additions; split++)
        offset += (int64_t)(header->references[split].count * sizeof(float));
    input_seek(file, (int64_t)(count * sizeof(float)) * arrays_in(record));
    return offset == file->payload_bytes;
}

static Order read_order(InputFile *file, uint64_t position, bool may_be_at_end) {
    uint64_t count;
    input_read(file, &count, sizeof count);
    require(file->path, position < count || (may_be_at_end && position == count),
            "its position is past the end of the data");
    Order order = {host_allocate(count, sizeof(int)), (int)count, (int)position};
    input_read(file, order.items, count * sizeof(int));
    bool *seen = host_allocate(count, sizeof *seen);
    for (const int *item = order.items; item < order.items + count; item++) {
        require(file->path, *item >= 0 && *item < order.count && !seen[*item],
                "its order of batches is not a permutation");
        seen[*item] = true;
    }
    free(seen);
    return order;
}

static Cursor read_cursor(InputFile *file, const Header *header) {
    Cursor cursor = {.shards = read_order(file, header->shard_position, false)};
    cursor.batches = read_order(file, header->batch_position, true);
    StoredMersenne stored;
    input_read(file, &stored, sizeof stored);
    require(file->path, stored.left >= 1 && stored.left <= MERSENNE_WORDS + 1,
            "its random number generator's state is invalid");
    cursor.generator.next = MERSENNE_WORDS + 1 - stored.left;
    memcpy(cursor.generator.words, stored.words, sizeof stored.words);
    return cursor;
}

static Reference read_reference(InputFile *file, uint32_t checksum, size_t count) {
    if (!count) return (Reference){0};
    Reference reference = {checksum, (int)count, host_allocate(count, sizeof(float))};
    input_read(file, reference.margins, count * sizeof(float));
    return reference;
}

static bool divides_every_tensor(const Tensors *tensors, int ranks) {
    for (int i = 0; i < tensors->count; i++)
        if (tensor_size(&tensors->items[i]) % (size_t)ranks) return false;
    return true;
}

StateRecord state_file_read(const char *path, const Tensors *tensors) {
    InputFile file = input_open(path, MAGIC_OPTIMIZER_STATE, remedy);
    Header h;
    memcpy(&h, file.header, sizeof h);
    if (h.additions > 1 || (h.version != 1 && (h.version != 2 || !h.additions)))
        fail(EXIT_BAD_INPUT, "%s: is damaged, or of a later version. Restore it, or update llmhip.", path);
    size_t P = tensors->parameters;
    StateRecord record = {.rank = h.rank,
                          .ranks = h.ranks,
                          .step = h.step,
                          .has_master = h.has_master,
                          .range = h.additions ? (Range){h.first, h.end} : (Range){0, P},
                          .health = h.health,
                          .plateau = h.plateau,
                          .order_checksum = h.order_checksum,
                          .model_checksum = h.model_checksum};
    require(path,
            h.rank >= 0 && h.rank < h.ranks && h.ranks <= MOST_RANKS &&
                h.settings_bytes <= MOST_SETTINGS_BYTES && record.range.first <= record.range.end &&
                record.range.end <= P,
            "its header is impossible");

    // Only the size tells whether llm.c used ZeRO.
    record.is_interleaved = !has_arrays_of(&file, &h, &record, record.range.end - record.range.first);
    require(path,
            !record.is_interleaved || (!h.additions && divides_every_tensor(tensors, h.ranks) &&
                                       has_arrays_of(&file, &h, &record, P / (size_t)h.ranks)),
            "its size does not fit the model's");
    if (h.shuffled) record.cursor = read_cursor(&file, &h);
    if (h.additions) {
        History *history = &record.history;
        input_read(&file, history, sizeof *history);
        require(path, history->tokens >= 0 && history->losses.count >= 0 && history->norms.count >= 0,
                "it counts below 0");
        record.settings = host_allocate(h.settings_bytes + 1, 1);
        input_read(&file, record.settings, h.settings_bytes);
        for (int split = 0; split < SPLITS; split++)
            record.references[split] =
                read_reference(&file, h.references[split].checksum, h.references[split].count);
    }
    input_close(&file);
    return record;
}

void state_record_free(StateRecord *record) {
    free(record->cursor.shards.items);
    free(record->cursor.batches.items);
    free(record->settings);
    for (int split = 0; split < SPLITS; split++) free(record->references[split].margins);
}

static void read_range(InputFile *file, const Tensors *tensors, StateArray array, Range range,
                       StateTransfer *sink, void *context) {
    float *values = host_allocate(PIECE, sizeof *values);
    for (size_t offset = range.first, count; offset < range.end; offset += count) {
        Range series = tensor_holding(tensors, offset)->series_range; // so no block of moments is cut
        count = overlap(overlap(range, series), (Range){offset, offset + PIECE}).end - offset;
        input_read(file, values, count * sizeof *values);
        for (size_t i = 0; i < count; i++)
            if (!isfinite(values[i]) || (array == SECOND_MOMENT && values[i] < 0))
                fail(EXIT_BAD_INPUT,
                     "%s: is damaged: for %s it holds %g, which no optimizer could have produced. %s",
                     file->path, tensor_holding(tensors, offset + i)->name, values[i], remedy);
        if (sink) sink(context, array, offset, values, count);
    }
    free(values);
}

void state_file_read_arrays(const char *path, const StateRecord *record, const Tensors *tensors,
                            StateTransfer *sink, void *context) {
    InputFile file = input_open(path, MAGIC_OPTIMIZER_STATE, remedy);
    for (int array = 0; array < arrays_in(record); array++) {
        if (!record->is_interleaved)
            read_range(&file, tensors, (StateArray)array, record->range, sink, context);
        for (int i = 0; record->is_interleaved && i < tensors->stored_count; i++) {
            size_t piece = tensor_size(tensors->stored[i]) / (size_t)record->ranks;
            size_t first = tensors->stored[i]->offset + piece * (size_t)record->rank;
            read_range(&file, tensors, (StateArray)array, (Range){first, first + piece}, sink, context);
        }
    }
    input_close(&file);
}

void state_file_verify(const char *path) {
    InputFile file = input_open(path, MAGIC_OPTIMIZER_STATE, remedy);
    uint32_t stored, computed = input_checksum(&file, file.payload_bytes - (int64_t)sizeof stored);
    input_read(&file, &stored, sizeof stored);
    input_close(&file);
    require(path, stored == computed, "its checksum is wrong");
}
