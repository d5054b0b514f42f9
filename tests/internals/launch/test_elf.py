from ...support import output_of, write


def test_reading_a_library_runs_none_of_the_program_s_files(tmp_path):
    write(tmp_path / "cmd.py", "print('cmd ran')")
    script = """
        import _ctypes, sys
        from fallbackguard._launch.binary import Binary
        print(Binary(getattr(_ctypes, "__file__", sys.executable)).has_kernels())
        print("pdb" in sys.modules)
        import cmd
    """
    assert output_of(write(tmp_path / "code.py", script)) == "False\nFalse\ncmd ran\n"
