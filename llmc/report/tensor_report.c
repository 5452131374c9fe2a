#include "tensor_report.h"

#include <stdio.h>
#include <stdlib.h>

#include "../model/model.h"

static void print_tensor(const Tensor *tensor) {
    printf("{\"name\":\"%s\",\"series\":\"%s\",", tensor->name, tensor->series);
    printf(tensor->layer < 0 ? "\"layer\":null," : "\"layer\":%d,", tensor->layer);
    printf(tensor->is_matrix ? "\"shape\":[%d,%d]," : "\"shape\":[%d],", tensor->used_rows, tensor->columns);
    printf("\"rows\":%d,\"experts\":%d,\"is_projection\":%s", tensor->rows, tensor->experts,
           tensor->is_projection ? "true" : "false");
    const Adapted *adapted = &tensor->adapted;
    if (adapted->weight) {
        printf(",\"adapts\":\"%s\",\"down\":\"%s\",\"blocks\":[0", adapted->weight->name,
               adapted->down->name);
        if (adapted->second < tensor->rows) printf(",%d", adapted->second);
        if (adapted->third < tensor->rows) printf(",%d", adapted->third);
        char *targets = spell_lora_targets(adapted->targets);
        printf("],\"targets\":\"%s\"", targets);
        free(targets);
    }
    putchar('}');
}

void report_tensors(const Config *config, Lora lora) {
    Tensors tensors = tensors_of(config, lora);
    char *descriptor = config_descriptor(config), *features = config_features(config);
    printf("{\"descriptor\":\"%s\",\"features\":\"%s\",\"padded_vocab\":%d,", descriptor, features,
           config->Vp);
    printf("\"adapter_values\":%zu,\"tensors\":[", tensors.adapter_values);
    for (int i = 0; i < tensors.stored_count; i++) {
        if (i) putchar(',');
        print_tensor(tensors.stored[i]);
    }
    puts("]}");
    free(descriptor);
    free(features);
    tensors_free(&tensors);
}
