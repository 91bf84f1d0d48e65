/* Runs a model that `convplan compile model.onnx --c FOLDER` has written, on tensors in raw files.

       cc run_model.c FOLDER/net.o -IFOLDER -lpthread -lm -o run_model
       ./run_model FOLDER/net.weights SIZE... INPUT_FILE... OUTPUT_FILE...
*/
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

static void fail(const char *subject, const char *reason) {
    fprintf(stderr, "%s: %s\n", subject, reason);
    exit(1);
}

static void check(const char *subject, int code) {
    if (code != NET_OK) fail(subject, net_error(code));
}

/* Prints a tensor's shape at these sizes, and gives memory for it. */
static void *allocate(const int64_t *sizes, const net_tensor *tensor, int64_t *bytes) {
    int64_t shape[NET_MOST_RANK];
    check(tensor->name, net_shape(sizes, tensor, shape, bytes));
    printf("%s: %s", tensor->name, tensor->type);
    for (int axis = 0; axis < tensor->rank; axis++) printf(" %lld", (long long)shape[axis]);
    printf("\n");
    void *memory = malloc(*bytes);
    if (!memory) fail(tensor->name, "there is not enough memory");
    return memory;
}

int main(int count, char **arguments) {
    if (count != 2 + NET_SIZES + NET_INPUTS + NET_OUTPUTS) fail("give", "WEIGHTS SIZE... INPUT_FILE... OUTPUT_FILE...");
    char **input_files = arguments + 2 + NET_SIZES, **output_files = input_files + NET_INPUTS;

    int64_t sizes[NET_SIZES + 1] = {0}, bytes, output_bytes[NET_OUTPUTS];
    for (int i = 0; i < NET_SIZES; i++) sizes[i] = atoll(arguments[2 + i]);

    void *inputs[NET_INPUTS + 1] = {0}, *outputs[NET_OUTPUTS];
    for (int i = 0; i < NET_INPUTS; i++) {
        inputs[i] = allocate(sizes, &net_inputs()[i], &bytes);
        FILE *file = fopen(input_files[i], "rb");
        if (!file || fread(inputs[i], 1, bytes, file) != (size_t)bytes) fail(input_files[i], "it is missing or short");
        fclose(file);
    }
    for (int i = 0; i < NET_OUTPUTS; i++) outputs[i] = allocate(sizes, &net_outputs()[i], &output_bytes[i]);

    net *model;
    check(arguments[1], net_open(arguments[1], 0, &model));
    check("net_run", net_run(model, sizes, (const void *const *)inputs, outputs));
    net_close(model);

    for (int i = 0; i < NET_OUTPUTS; i++) {
        FILE *file = fopen(output_files[i], "wb");
        if (!file || fwrite(outputs[i], 1, output_bytes[i], file) != (size_t)output_bytes[i] || fclose(file))
            fail(output_files[i], "it cannot be written");
        free(outputs[i]);
    }
    for (int i = 0; i < NET_INPUTS; i++) free(inputs[i]);
    return 0;
}
