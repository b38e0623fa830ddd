#!/bin/bash
(
  set -ex
  [[ -d ~backup-bot && ! -e /app/token ]]
  [[ $(runuser -u backup-bot -- cat /etc/backup/token) == "not-a-real-token" ]]
  runuser -u backup-bot -- test ! -w /etc/backup/token -a ! -O /etc/backup/token -a ! -w /etc/backup
  runuser -u nobody -- test ! -r /etc/backup/token
)
echo $(($? == 0)) >/logs/verifier/reward.txt
