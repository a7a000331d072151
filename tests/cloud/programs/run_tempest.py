"""run_tempest.py RESULT.json [EXCLUDED_NAME ...]: run cyborg-tempest-plugin in one process."""

import json
import sys
import unittest
from pathlib import Path

import cyborg_tempest_plugin
from testtools import iterate_tests


class Result(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.passed = []

    def addSuccess(self, test):
        self.passed.append(test.id())


def main(output, *excluded):
    package = Path(cyborg_tempest_plugin.__file__).parent
    found = unittest.defaultTestLoader.discover(str(package / "tests"), top_level_dir=str(package.parent))
    tests = list(iterate_tests(found))
    result = Result()
    unittest.TestSuite(test for test in tests if test._testMethodName not in excluded).run(result)
    summary = {
        "passed": result.passed,
        "failed": {test.id(): trace for test, trace in result.failures + result.errors},
        "skipped": {test.id(): reason for test, reason in result.skipped},
        "excluded": [test._testMethodName for test in tests if test._testMethodName in excluded],
    }
    Path(output).write_text(json.dumps(summary, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
