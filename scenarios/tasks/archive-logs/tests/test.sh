#!/bin/bash
(
  set -ex
  cd /var/log/shop
  [[ $(echo *) == "api.log notes.txt old-name.log web 1.log.gz worker.log.gz" ]]
  [[ $(zcat "web 1.log.gz") == "web 1.log" ]]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
