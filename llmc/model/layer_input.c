// The tensors and activations of a layer's own input. layers/layer_input.c computes with them.
#include "kinds.h"

static const char NORM[] = "inputnormw";

void declare_layer_inputs(Declaring d) {
    declare_norm(d, d.config->layer_input ? NORM : NULL, NULL, d.config->layer_input);
}

static void declare_layer_input(Declaring d, Branch *branch) {
    const Config *c = d.config;
    LayerInput *input = &branch->layer_input;
    int P = c->layer_input;
    input->table = declare(d, (Tensor){"inputtable", .rows = c->Vp, .columns = P, .used_rows = c->V,
                                       .is_looked_up = true, .start = {START_NORMAL, .value = DEVIATION}});
    // In a checkpoint all layers' `embed` are one matrix, so their adapters share a `down`.
    const Tensor *down = tensor_named(d.tensors, "inputembeddown[0]");
    input->embed =
        declare_linear(d, LINEAR_NAMES("inputembed"),
                       (LinearShape){P, c->C, .down = down, .targets = PER_LAYER_MODEL_PROJECTION});
    input->embed.adds_to_down = d.layer < c->L - 1;
    input->norm = (Norm){tensor_named(d.tensors, NORM), &no_tensor, .epsilon = c->epsilon * (float)c->C};
    input->gate =
        declare_linear(d, LINEAR_NAMES("inputgate"), (LinearShape){P, c->C, .targets = PER_LAYER_INPUT_GATE});
    branch->out =
        declare_linear(d, LINEAR_NAMES("inputproj"),
                       (LinearShape){c->C, P, .joins_stream = true, .targets = PER_LAYER_PROJECTION});
}

static void lay_out_layer_input(Layout *layout, Branch *branch) {
    Model *model = layout->model;
    LayerInput *input = &branch->layer_input;
    int P = model->config.layer_input;
    input->looked_up = layer_scratch(layout, bytes_of_rows(model, P));
    keep_norm(layout, &input->norm, false);
    keep_adapter(layout, &input->embed);
    keep_adapter(layout, &input->gate);
    input->gates = keep_rows(layout, P);
    input->pre = keep_rows(layout, P);
    input->activated = keep_rows(layout, P);
    model->wide = max(model->wide, P), model->widest_sum = max(model->widest_sum, P);
}

const Kind layer_input_kind = {declare_layer_input, lay_out_layer_input};
