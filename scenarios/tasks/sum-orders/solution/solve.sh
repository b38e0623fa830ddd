#!/bin/bash
set -e
awk -F, 'NR > 1 && $4 != "cancelled" { units[$2] += $3 } END { for (p in units) print p, units[p] }' \
  /app/orders.csv | sort -k2,2nr >/app/totals.txt
