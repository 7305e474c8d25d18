/* Times any model that was compiled as net.o:  benchmark [THREADS] [RUNS] */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "net.h"

#ifdef _WIN32
#include <windows.h>
static double milliseconds(void)
{
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return 1e3 * now.QuadPart / rate.QuadPart;
}
#else
static double milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}
#endif

static void *needed(void *pointer)
{
    if (!pointer) {
        fprintf(stderr, "there is no memory, or this CPU cannot run the model\n");
        exit(1);
    }
    return pointer;
}

static float *noise(size_t size)
{
    float *values = needed(malloc(size * sizeof(float)));
    for (size_t index = 0; index < size; index++)
        values[index] = rand() / (float)RAND_MAX;
    return values;
}

static int ascending(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

int main(int argc, char **argv)
{
    int threads = argc > 1 ? atoi(argv[1]) : 1, runs = argc > 2 ? atoi(argv[2]) : 50;
    if (threads < 1 || runs < 1) {
        fprintf(stderr, "usage: benchmark [THREADS] [RUNS]\n");
        return 1;
    }
    double *times = needed(calloc(runs, sizeof(double))), start = milliseconds();
    net *model = needed(net_create(threads));
    printf("create: %.2f ms, ", milliseconds() - start);
    printf("for %s on %d thread(s)\n", net_instruction_set(model), threads);

    for (int shape = 0; shape < NET_SHAPE_COUNT; shape++) {
        float *inputs[NET_INPUT_COUNT], *outputs[NET_OUTPUT_COUNT];
        for (int n = 0; n < NET_INPUT_COUNT; n++)
            inputs[n] = noise(net_inputs[shape][n].size);
        for (int n = 0; n < NET_OUTPUT_COUNT; n++)
            outputs[n] = noise(net_outputs[shape][n].size);
        net_select_shape(model, shape);
        for (int run = 0; run < runs; run++) {
            start = milliseconds();
            if (net_run(model, (const float *const *)inputs, outputs) != NET_OK)
                return 1;
            times[run] = milliseconds() - start;
        }
        qsort(times, runs, sizeof(double), ascending);
        printf("shape %d: median %.3f ms, least %.3f ms\n", shape, times[runs / 2], times[0]);
        for (int n = 0; n < NET_INPUT_COUNT; n++)
            free(inputs[n]);
        for (int n = 0; n < NET_OUTPUT_COUNT; n++)
            free(outputs[n]);
    }
    net_destroy(model);
    free(times);
    return 0;
}
