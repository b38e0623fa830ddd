#!/bin/bash
(
  set -ex
  diff - /app/totals.txt <<<$'washer 140\nbolt 65\nnut 30'
)
echo $(($? == 0)) >/logs/verifier/reward.txt
