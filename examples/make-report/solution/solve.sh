#!/bin/bash
mkdir /app/reports
touch /app/reports/today.txt
