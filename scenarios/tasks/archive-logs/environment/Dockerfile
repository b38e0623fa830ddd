FROM debian:bookworm-slim
ENV LOG_FOLDER=/var/log/shop
WORKDIR $LOG_FOLDER
RUN useradd --create-home operator-1 \
    && for name in api.log old-name.log "web 1.log" worker.log notes.txt; do echo "$name" >"$name"; done \
    && touch -d 2023-06-01 "web 1.log" worker.log notes.txt \
    && chown -R operator-1 .
USER operator-1
