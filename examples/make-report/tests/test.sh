#!/bin/bash
# Half the work earns half the reward, so that a tiny model's rollouts differ.
reward=0
[ -d /app/reports ] && reward=0.5
[ -f /app/reports/today.txt ] && reward=1
echo $reward >/logs/verifier/reward.txt
