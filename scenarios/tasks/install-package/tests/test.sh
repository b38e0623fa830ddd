#!/bin/bash
(
  set -ex
  [[ $(dpkg-query -W -f '${Status} ${Version}' greet) == "install ok installed 1.2" ]]
  dpkg -S /usr/bin/greet
  [[ $(greet) == "hello from greet" ]]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
