/* Prints the five likeliest classes of a picture. It reads binary PPM, which needs no library. */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

#if NET_OUTPUT_COUNT != 1
#error "this example is for a classifier, which has one output"
#endif

static int read_number(FILE *file)
{
    int number = 0;
    while (fscanf(file, " #%*[^\n]") != EOF && fscanf(file, "%5d", &number) != 1)
        if (ungetc(fgetc(file), file) != '#')
            return 0;
    return number;
}

static unsigned char *read_ppm(const char *path, int *width, int *height)
{
    unsigned char *pixels = NULL;
    FILE *file = fopen(path, "rb");
    if (!file)
        return NULL;
    if (fgetc(file) == 'P' && fgetc(file) == '6' && (*width = read_number(file)) > 0
        && (*height = read_number(file)) > 0 && read_number(file) == 255 && fgetc(file) != EOF) {
        size_t size = (size_t)*width * *height * 3;
        pixels = malloc(size);
        if (pixels && fread(pixels, 1, size, file) != size) {
            free(pixels);
            pixels = NULL;
        }
    }
    fclose(file);
    return pixels;
}

int main(int argc, char **argv)
{
    int width, height;
    unsigned char *pixels = argc == 2 ? read_ppm(argv[1], &width, &height) : NULL;
    if (!pixels) {
        fprintf(stderr, "usage: classify PICTURE.ppm (binary, with 8-bit colours)\n");
        return 1;
    }

    size_t classes = net_outputs[0][0].size;
    float *scores = malloc(classes * sizeof(float));
    net *model = net_create(2);
    int failed = !scores || !model
        || net_run_pixels(model, pixels, NET_RGB, width, height, 3 * width, &scores, NULL);
    if (failed)
        fprintf(stderr, "the model could not run\n");

    for (size_t place = 0; !failed && place < 5 && place < classes; place++) {
        size_t best = 0;
        for (size_t index = 1; index < classes; index++)
            if (scores[index] > scores[best])
                best = index;
        printf("class %zu: %.4f\n", best, scores[best]);
        scores[best] = -1e30f;
    }

    net_destroy(model);
    free(scores);
    free(pixels);
    return failed;
}
