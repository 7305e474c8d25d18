/* run_net THREADS: for each shape, reads inputs from in.bin and writes outputs to out.bin.
 * It fails if a run changes the floating-point state. It prints the instruction set. */
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

int main(int argc, char **argv)
{
    FILE *in = fopen("in.bin", "rb"), *out = fopen("out.bin", "wb");
    fesetround(FE_UPWARD);
    net *model = net_create(argc > 1 ? atoi(argv[1]) : 1);
    if (!model)
        return 2;
    for (int shape = 0; shape < NET_SHAPE_COUNT; shape++) {
        float *inputs[NET_INPUT_COUNT], *outputs[NET_OUTPUT_COUNT];
        for (int n = 0; n < NET_INPUT_COUNT; n++) {
            size_t size = net_inputs[shape][n].size;
            if (fread(inputs[n] = malloc(4 * size), 4, size, in) != size)
                return 3;
        }
        for (int n = 0; n < NET_OUTPUT_COUNT; n++)
            outputs[n] = malloc(4 * net_outputs[shape][n].size);
        feclearexcept(FE_ALL_EXCEPT);
        if (net_select_shape(model, shape) || net_run(model, (const float *const *)inputs, outputs))
            return 4;
        if (fegetround() != FE_UPWARD || fetestexcept(FE_ALL_EXCEPT))
            return 5;
        for (int n = 0; n < NET_OUTPUT_COUNT; n++) {
            fwrite(outputs[n], 4, net_outputs[shape][n].size, out);
            free(outputs[n]);
        }
        for (int n = 0; n < NET_INPUT_COUNT; n++)
            free(inputs[n]);
    }
    puts(net_instruction_set(model));
    net_destroy(model);
    return fclose(in) | fclose(out);
}
