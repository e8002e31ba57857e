"""The teachers that `--teacher` can name. Each is one file and one entry of `TEACHERS`."""

from tfrobust.training.teachers.base import Teacher, TeacherContext, TeacherOutput
from tfrobust.training.teachers.consistency import fit_consistency_teacher
from tfrobust.training.teachers.pretrained import fit_pretrained_teacher
from tfrobust.training.teachers.trees import fit_tree_teacher

__all__ = ["TEACHERS", "Teacher", "TeacherContext", "TeacherOutput"]

TEACHERS: dict[str, Teacher] = {
    "consistency": fit_consistency_teacher,
    "pretrained": fit_pretrained_teacher,
    "trees": fit_tree_teacher,
}
