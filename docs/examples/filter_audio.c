/* Streams float32 samples from standard input through a model with one channel, to standard output.

   convplan compile model.onnx --stream time --c folder
   cc filter_audio.c folder/net.o -Ifolder -lpthread -lm -o filter_audio
   ./filter_audio folder/net.weights 160 < in.raw > out.raw */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

static void check(int code) {
    if (code == NET_OK) return;
    fprintf(stderr, "%s\n", net_error(code));
    exit(1);
}

/* The number of results differs from push to push, so ask for it first. */
static void push(net *model, net_stream *stream, int64_t length, const float *samples) {
    int64_t bytes;
    check(net_push_shape(stream, length, net_outputs(), NULL, &bytes));
    void *results = malloc(bytes);
    check(net_push(model, stream, length, (const void *[]){samples}, (void *[]){results}));
    if (bytes) fwrite(results, 1, bytes, stdout);
    free(results);
}

int main(int argc, char **argv) {
    long chunk = argc == 3 ? atol(argv[2]) : 0;
    float *samples = chunk > 0 ? calloc(chunk, sizeof(float)) : NULL;
    if (!samples) {
        fprintf(stderr, "usage: %s WEIGHTS SAMPLES_IN_A_CHUNK\n", argv[0]);
        return 2;
    }
    net *model;
    net_stream stream;
    check(net_open(argv[1], 0, &model));
    check(net_stream_open(&stream));
    for (size_t length; (length = fread(samples, sizeof(float), chunk, stdin)) > 0;) push(model, &stream, length, samples);
    push(model, &stream, NET_FINISH, NULL);
    net_stream_close(&stream);
    net_close(model);
    free(samples);
    return 0;
}
