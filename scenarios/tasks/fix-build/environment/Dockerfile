FROM debian:bookworm-slim
RUN command -v cc && command -v make || { apt-get update && apt-get install -y gcc libc6-dev make; }
WORKDIR /app
COPY Makefile main.c order.c ./
