#!/bin/bash
set -e
cd /app
sed -i 's/^median: main.c$/median: main.c order.c/' Makefile
sed -i 's|) / 2;|) / 2.0;|' main.c
make
