#!/bin/sh
# Trains a teacher, then a student under it. Both are validated as they go.
#   examples/train.sh DATA OUT [FLAG ...]
# The flags go to both commands. TEACHER, STUDENT and RECIPE choose the rest.
set -eu
data=$1 out=$2
shift 2

visdistill train "$data" --model "${TEACHER:-deeplabv3/resnet50}" --out "$out/teacher" "$@"
visdistill distill "$data" --teacher "$out/teacher" --student "${STUDENT:-deeplabv3/mobilenetv3_large_100}" \
    --recipe "${RECIPE:-structured}" --out "$out/student" "$@"
