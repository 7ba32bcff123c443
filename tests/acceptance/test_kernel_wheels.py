import filecmp
import shlex

TARGETS = [f"//:yue2_kernels_wheel_sm{number}" for number in (80, 86, 89, 90, 100, 120, 121)]
# In a mount namespace, covers the host's headers, compilers and Pythons. Then builds.
HIDDEN = r"""
bazel=$(python3 -c "import runpy; t = runpy.run_path('tools/bazel'); p = t['_prefix']()
print(p + '/bin/bazel-real', end=' ')
print('--install_base=' + t['_install_base'](p), '--server_javabase=' + p + '/lib/jvm')")
for folder in /usr/include /usr/lib/gcc /usr/local /usr/lib/python3* ~/.pyenv; do
    if [ -d "$folder" ]; then mount -t tmpfs none "$folder"; fi
done
for tool in /usr/bin/*gcc* /usr/bin/*g++* /usr/bin/*-a[sr] /usr/bin/*-ld* \
    /usr/bin/python* /usr/bin/git; do
    if [ -f "$tool" ]; then mount --bind /dev/null "$tool"; fi
done
for tool in cc c++ as ld nvcc python3 git; do if $tool --version; then exit 9; fi; done
exec $bazel --batch build """


def test_all_wheels_are_identical_in_a_checkout_that_sees_no_host_tools(clone):
    first, second = clone("first"), clone("elsewhere/second")
    first.run("tools/bazel", "build", *TARGETS)
    second.run("unshare", "-rm", "sh", "-ec", HIDDEN + shlex.join(TARGETS))
    wheels = sorted(
        path.relative_to(first.root) for path in first.root.glob("bazel-bin/yue2*/*.whl")
    )
    assert len(wheels) == len(TARGETS)
    for wheel in wheels:
        assert filecmp.cmp(first.root / wheel, second.root / wheel, shallow=False)
