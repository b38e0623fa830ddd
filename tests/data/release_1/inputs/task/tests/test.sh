#!/bin/bash
grep -qx stored /root/answer
echo $(($? == 0)) >/logs/verifier/reward.txt
