median: main.c
	$(CC) -o $@ $^
