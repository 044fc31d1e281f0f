/* Stands for a program that is linked with libibverbs.a. */
int ibv_open_device(void)
{
	return 0;
}

int main(void)
{
	return ibv_open_device();
}
