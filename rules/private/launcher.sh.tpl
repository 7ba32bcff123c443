#!/bin/sh
runfiles=${TEST_SRCDIR:-$0.runfiles}
case $runfiles in /*) ;; *) runfiles=$PWD/$runfiles ;; esac
root=$runfiles/{workspace}
export RUNFILES_DIR="$runfiles" PYTHONPATH="{python_path}" PYTHONNOUSERSITE=1
export ENGINEKILN_GIT="$root/{git}" PYTHONDONTWRITEBYTECODE=1
unset PYTHONHOME
exec "$root/{python}" -P -m {module} {arguments} "$@"
