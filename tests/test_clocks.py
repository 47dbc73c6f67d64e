import re

from tests.clocks import CHOOSING, DATING, WAITING
from tests.test_architecture import PACKAGE


def test_each_clock_that_the_package_reads_is_replaced_in_tests_or_only_sets_a_deadline():
    reads = re.compile(r"\btime\.(monotonic|perf_counter|process_time|time)(_ns)?\(|^from time import", re.MULTILINE)
    readers = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")
        for path in PACKAGE.rglob("*.py")
        if reads.search(path.read_text())
    }
    assert readers == {*CHOOSING, *WAITING, *DATING}
