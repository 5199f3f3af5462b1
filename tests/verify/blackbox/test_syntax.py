from truestep.verify.blackbox.reach import syntax


def test_code_that_was_generated_from_a_template_is_in_no_function(tmp_path):
    (template := tmp_path / "kernel.c.jinja").write_text("/* The CPU's {{ name }} */\n")
    assert syntax.function_of(compile("pass", str(template), "exec")) is None
