#!/bin/bash
(
  set -ex
  exec 3<>/dev/tcp/127.0.0.1/7070
  echo ping >&3
  read -r -t 10 answer <&3
  [[ $answer == "pong from $(cat /run/pongd/pid)" ]]
  grep -q pongd "/proc/$(cat /run/pongd/pid)/cmdline"
)
echo $(($? == 0)) >/logs/verifier/reward.txt
