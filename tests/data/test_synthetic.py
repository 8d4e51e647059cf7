from jslide import read_xmc
from jslide.data.synthetic import main, make_synthetic, write_xmc


def test_a_seed_fixes_the_rows_and_a_file_keeps_them(tmp_path, as_rows):
    write_xmc(make_synthetic(50, 30, 7, seed=1), tmp_path / "rows.txt")
    rows = as_rows(read_xmc(tmp_path / "rows.txt"))
    assert rows == as_rows(make_synthetic(50, 30, 7, seed=1)) != as_rows(make_synthetic(50, 30, 7, seed=2))


def test_the_command_writes_two_splits_of_one_learnable_task(tmp_path):
    main([str(tmp_path / "new")])
    train, test = (read_xmc(tmp_path / "new" / name) for name in ("train.txt", "test.txt"))
    nearest = (test.features[:100] @ train.features.T).toarray().argmax(axis=1)
    assert (train.labels[nearest].multiply(test.labels[:100]).sum(axis=1) > 0).mean() > 0.5
