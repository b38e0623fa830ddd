#!/bin/bash
set -e
find "$LOG_FOLDER" -name '*.log' ! -newermt 2024-01-01 -exec gzip {} +
