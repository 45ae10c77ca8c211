# Builds the stand-ins into OUT. The goal `cuobject` also needs CUOBJECT, a folder with NVIDIA's include/ and lib/.
FLAGS = -O2 -g -D_GNU_SOURCE -Wall -Wextra -Wno-unused-parameter -Werror
LIBRARY = $(FLAGS) -shared -fPIC

all: $(OUT)/dc.so $(OUT)/cuda/libcuda.so.1 $(OUT)/probe
cuobject: $(OUT)/cuobject.so
.PHONY: all cuobject

$(OUT)/dc.so: $(wildcard dc/*) Makefile
	mkdir -p $(@D)
	$(CC) $(LIBRARY) -Wl,-Bsymbolic-functions $(filter %.c,$^) -o $@ -libverbs -ldl -lpthread

$(OUT)/cuda/libcuda.so.1: cuda.c Makefile
	mkdir -p $(@D)
	$(CC) $(LIBRARY) -Wl,-soname,libcuda.so.1 $< -o $@ -lpthread

$(OUT)/probe: probe.c $(OUT)/cuda/libcuda.so.1
	$(CC) $(FLAGS) $^ -o $@ -libverbs -lmlx5

$(OUT)/cuobject.so: cuobject.cc Makefile
	mkdir -p $(@D)
	$(CXX) $(LIBRARY) -isystem $(CUOBJECT)/include $< -o $@ -L$(CUOBJECT)/lib -lcuobjclient
