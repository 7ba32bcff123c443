"""Tests the choice of upstream's tests for a series' files."""

from enginekiln.steps.upstream_tests import related_tests

TESTS = {
    "tests/a/test_by_name.py": "from vllm.core import (\n    other,\n    sampler,\n)\n",
    "tests/core/test_sampler.py": "from vllm.core.sampler import Sampler\n",
    "tests/core/test_cpu_sampler.py": "import vllm.core.sampler\n",
    "tests/other/test_sampler.py": "from vllm.other.sampler import Sampler\n",
    "tests/a/test_inner.py": "def test():\n    import vllm.core.sampler as s\n",
    "tests/a/test_longer.py": "import vllm.core.sampler_v2\nfrom vllm.core import resampler\n",
    "tests/a/test_mention.py": "# import vllm.core.sampler\n",
    "tests/kernels/test_activation.py": "",
    "tests/test_own.py": "",
}


def test_changed_tests_come_first_then_namesakes_then_importers():
    changed = ["vllm/core/sampler.py", "csrc/activation_kernels.cu", "tests/test_own.py"]
    assert related_tests(changed, TESTS) == [
        "tests/test_own.py",
        "tests/core/test_sampler.py",
        "tests/kernels/test_activation.py",
        "tests/core/test_cpu_sampler.py",
        "tests/a/test_inner.py",
        "tests/a/test_by_name.py",
    ]
