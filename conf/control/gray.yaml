_target_: vacetune.data.control.Gray
