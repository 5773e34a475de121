import pytest

from agentsched.workloads.swe_agent.shell import Shell
from agentsched.workloads.swe_agent.shell_jobs import UNITTEST, script_for
from agentsched.workloads.swe_agent.tasks import shipped_tasks


def test_there_are_enough_distinct_tasks():
    assert len({task.program for task in shipped_tasks().values()}) >= 16


@pytest.mark.parametrize("task", shipped_tasks().values(), ids=shipped_tasks())
def test_a_task_fails_before_its_script_s_edit_and_passes_after(task, scratch):
    scratch.fill(task.files)
    commands = [call.arguments["command"] for (call,) in script_for(task)]
    look, before, edit, after = (Shell().run(scratch, command) for command in commands)
    assert commands[1] == commands[3] == UNITTEST
    assert task.program.count(task.bug) == 1 and task.program in look.output
    assert before.exit_code == 1 and "are wrong" in before.output, before.output
    assert edit.exit_code == 0
    assert after.exit_code == 0 and "Ran 1 test" in after.output, after.output
