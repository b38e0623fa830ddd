#include <stdio.h>
#include <stdlib.h>

int order(const void *left, const void *right);

int main(int argc, char **argv) {
  int count = argc - 1, *numbers = calloc(argc, sizeof(int));
  for (int i = 0; i < count; i++) numbers[i] = atoi(argv[i + 1]);
  qsort(numbers, count, sizeof(int), order);
  double median = (numbers[(count - 1) / 2] + numbers[count / 2]) / 2;
  printf("%g\n", median);
  return 0;
}
