#!/bin/sh
# Scores a model with flips and three scales, and writes its masks for a folder of images.
#   examples/test.sh MODEL DATA IMAGES OUT
set -eu

visdistill eval "$1" "$2" --flip --scales 0.75,1,1.25
visdistill predict "$1" "$3" --out "$4"
