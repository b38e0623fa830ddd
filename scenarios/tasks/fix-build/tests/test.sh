#!/bin/bash
(
  set -ex
  cd /app
  rm -f median
  make
  [[ $(./median 9 1 5) == 5 ]]
  [[ $(./median 10 -4 3 2) == 2.5 ]]
  [[ $(./median 7) == 7 ]]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
