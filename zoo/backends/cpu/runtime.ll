; What every kernel shares: answering XLA's call, and dealing tasks out to XLA's threads.
;
; This is LLVM's assembly language, so that installing the zoo needs no C compiler. The structures are those
; of xla/ffi/api/c_api.h, which jaxlib ships. A field that is not used here is a placeholder of its size.

%Frame = type { i64, ptr, ptr, ptr, i32, %List, %List }  ; size, extension, API, context, stage, operands, results
%List = type { i64, ptr, i64, ptr, ptr }                 ; the last is the array of buffers
%Request = type { i64, ptr, ptr, ptr, ptr }              ; size, extension, and up to three arguments

; One launch. Whoever leaves it last frees it, since a helper may wake up after all the work is done.
%Job = type {
  i64,  ; 0: the next task that nobody has taken
  i64,  ; 1: how many tasks are done
  i64,  ; 2: how many threads have not left
  i64,  ; 3: how many seats are taken. The caller has seat 0, and each seat has a workspace.
  i64,  ; 4: the number of tasks
  i64,  ; 5: the number of threads
  i64,  ; 6: the size of a thread's workspace
  ptr,  ; 7: the workspaces
  ptr,  ; 8: the kernel's `tasks`
  ptr,  ; 9: the operands
  ptr   ; 10: the results
}

@zoo_threads = global i64 1
; OpenMP's threads, which one thread may lend to its own launches.
%Team = type {
  i64,       ; 0: the id of that thread
  ptr,       ; 1: GOMP_parallel
  ptr,       ; 2: fegetenv
  ptr,       ; 3: fesetenv
  [8 x i64]  ; 4: the floating-point settings that OpenMP's threads start with
}
@zoo_team = global ptr @no_team
@no_team = internal constant %Team zeroinitializer
; A mailbox for each seat. It holds null, or itself while a helper waits there, or a job for that helper.
@mailboxes = internal global [4096 x ptr] zeroinitializer
@no_memory = private constant [52 x i8] c"There is not enough memory for this kernel's tiles.\00"

declare ptr @malloc(i64)
declare void @free(ptr)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
declare ptr @llvm.ptrmask.p0.i64(ptr, i64)

; Call the function at this place in XLA's table. It gives an error, or null.
define internal ptr @ask_xla(ptr %frame, i64 %place, i64 %size, ptr %a, ptr %b, ptr %c) {
  %request = alloca %Request
  %r0 = insertvalue %Request zeroinitializer, i64 %size, 0
  %r2 = insertvalue %Request %r0, ptr %a, 2
  %r3 = insertvalue %Request %r2, ptr %b, 3
  %r4 = insertvalue %Request %r3, ptr %c, 4
  store %Request %r4, ptr %request
  %api.field = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.field
  %function.field = getelementptr i8, ptr %api, i64 %place
  %function = load ptr, ptr %function.field
  %error = call ptr %function(ptr %request)
  ret ptr %error
}

; Ask something of XLA's thread pool, and say whether that worked. A program may have no pool.
define internal i1 @ask_pool(ptr %frame, i64 %place, i64 %size, ptr %b, ptr %c) {
  %context.field = getelementptr %Frame, ptr %frame, i32 0, i32 3
  %context = load ptr, ptr %context.field
  %error = call ptr @ask_xla(ptr %frame, i64 %place, i64 %size, ptr %context, ptr %b, ptr %c)
  %worked = icmp eq ptr %error, null
  br i1 %worked, label %end, label %failed
failed:
  call ptr @ask_xla(ptr %frame, i64 64, i64 24, ptr %error, ptr null, ptr null)  ; Error_Destroy
  br label %end
end:
  ret i1 %worked
}

; Take tasks until none is left: many at first, so that each thread works on one stretch of memory, and few at
; the end, so that all finish together.
define internal void @work(ptr %job, i64 %seat) {
  %done.field = getelementptr %Job, ptr %job, i32 0, i32 1
  %fixed.field = getelementptr %Job, ptr %job, i32 0, i32 4
  %fixed = load { i64, i64, i64, ptr, ptr, ptr, ptr }, ptr %fixed.field
  %count = extractvalue { i64, i64, i64, ptr, ptr, ptr, ptr } %fixed, 0
  %threads = extractvalue { i64, i64, i64, ptr, ptr, ptr, ptr } %fixed, 1
  %size = extractvalue { i64, i64, i64, ptr, ptr, ptr, ptr } %fixed, 2
  %workspaces = extractvalue { i64, i64, i64, ptr, ptr, ptr, ptr } %fixed, 3
  %tasks = extractvalue { i64, i64, i64, ptr, ptr, ptr, ptr } %fixed, 4
  %operands = extractvalue { i64, i64, i64, ptr, ptr, ptr, ptr } %fixed, 5
  %results = extractvalue { i64, i64, i64, ptr, ptr, ptr, ptr } %fixed, 6
  %offset = mul i64 %seat, %size
  %workspace = getelementptr i8, ptr %workspaces, i64 %offset
  %shares = mul i64 %threads, 4
  br label %look
look:
  %first = load atomic i64, ptr %job monotonic, align 8
  %any = icmp ult i64 %first, %count
  br i1 %any, label %take, label %end
take:
  %left = sub i64 %count, %first
  %share = udiv i64 %left, %shares
  %length = call i64 @llvm.umax.i64(i64 %share, i64 1)
  %stop = add i64 %first, %length
  %outcome = cmpxchg ptr %job, i64 %first, i64 %stop monotonic monotonic
  %taken = extractvalue { i64, i1 } %outcome, 1
  br i1 %taken, label %run, label %look
run:
  call void %tasks(ptr %operands, ptr %results, ptr %workspace, i64 %first, i64 %stop)
  atomicrmw add ptr %done.field, i64 %length release
  br label %look
end:
  ret void
}

define internal void @leave(ptr %job) {
  %present.field = getelementptr %Job, ptr %job, i32 0, i32 2
  %present = atomicrmw sub ptr %present.field, i64 1 acq_rel
  %is_last = icmp eq i64 %present, 1
  br i1 %is_last, label %last, label %end
last:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}

; A helper does its share, and then stays awake for about 0.1 ms in case another launch follows. A model runs
; hundreds of kernels in a row that are over before a sleeping thread could join them.
define internal void @help(ptr %first) {
entry:
  br label %begin
begin:
  %job = phi ptr [%first, %entry], [%mail, %open]
  %seats.field = getelementptr %Job, ptr %job, i32 0, i32 3
  %seat = atomicrmw add ptr %seats.field, i64 1 monotonic
  call void @work(ptr %job, i64 %seat)
  %box = getelementptr ptr, ptr @mailboxes, i64 %seat
  %claim = cmpxchg ptr %box, ptr null, ptr %box monotonic monotonic
  %is_mine = extractvalue { ptr, i1 } %claim, 1
  call void @leave(ptr %job)
  br i1 %is_mine, label %wait, label %end
wait:
  %looks = phi i32 [0, %begin], [%more, %wait]
  %more = add i32 %looks, 1
  call void @$PAUSE
  %seen = load atomic ptr, ptr %box monotonic, align 8
  %is_empty = icmp eq ptr %seen, %box
  %is_patient = icmp ult i32 %more, 4096
  %goes_on = and i1 %is_empty, %is_patient
  br i1 %goes_on, label %wait, label %open
open:
  %mail = atomicrmw xchg ptr %box, ptr null acquire
  %is_job = icmp ne ptr %mail, %box
  br i1 %is_job, label %begin, label %end
end:
  ret void
}

; Save this thread's floating-point settings, and take others. Kernels need XLA's, which flush subnormals.
define internal void @swap_settings(ptr %old, ptr %new) {
  %team = load ptr, ptr @zoo_team
  %fields = load { i64, ptr, ptr, ptr }, ptr %team
  %get = extractvalue { i64, ptr, ptr, ptr } %fields, 2
  %set = extractvalue { i64, ptr, ptr, ptr } %fields, 3
  call i32 %get(ptr %old)
  call i32 %set(ptr %new)
  ret void
}

; What each thread of a team does, given a job and its settings. The team may have more threads than seats.
define internal void @sit_down(ptr %order) {
  %own = alloca [8 x i64]
  %unused = alloca [8 x i64]
  %job = load ptr, ptr %order
  %settings = getelementptr ptr, ptr %order, i64 1
  %seats.field = getelementptr %Job, ptr %job, i32 0, i32 3
  %threads.field = getelementptr %Job, ptr %job, i32 0, i32 5
  %taken = atomicrmw add ptr %seats.field, i64 1 monotonic
  %seat = sub i64 %taken, 1
  %threads = load i64, ptr %threads.field
  %has_seat = icmp ult i64 %seat, %threads
  br i1 %has_seat, label %seated, label %end
seated:
  call void @swap_settings(ptr %own, ptr %settings)
  call void @work(ptr %job, i64 %seat)
  call void @swap_settings(ptr %unused, ptr %own)
  br label %end
end:
  ret void
}

; Do a job with the team. OpenMP may start its threads now, and they must not inherit XLA's settings.
define internal void @borrow(ptr %team, ptr %job) {
  %order = alloca { ptr, [8 x i64] }
  %unused = alloca [8 x i64]
  store ptr %job, ptr %order
  %settings = getelementptr ptr, ptr %order, i64 1
  %usual = getelementptr %Team, ptr %team, i32 0, i32 4
  %parallel.field = getelementptr %Team, ptr %team, i32 0, i32 1
  %parallel = load ptr, ptr %parallel.field
  call void @swap_settings(ptr %settings, ptr %usual)
  call void %parallel(ptr @sit_down, ptr %order, i32 0, i32 0)  ; returns when all the threads have
  call void @swap_settings(ptr %unused, ptr %settings)
  ret void
}

; `work` is about how many instructions a task takes. Waking a thread costs as much as 50,000 of them, and
; calling one that is awake a tenth of that.
define ptr @zoo_launch(ptr %frame, ptr %prepare, ptr %tasks, i64 %size, i64 %work) {
  %pool.slot = alloca i64
  %extension.field = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.field
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %plan, label %extended
extended:
  %kind.field = getelementptr i8, ptr %extension, i64 8
  %kind = load i32, ptr %kind.field
  %is_question = icmp eq i32 %kind, 1
  br i1 %is_question, label %describe, label %plan
describe:  ; XLA first asks which version of its interface a handler speaks: 0.3, with no special traits
  %metadata.field = getelementptr i8, ptr %extension, i64 24
  %metadata = load ptr, ptr %metadata.field
  %version.field = getelementptr i8, ptr %metadata, i64 24
  store { i32, i32, i32 } { i32 0, i32 3, i32 0 }, ptr %version.field
  ret ptr null

plan:
  %operands.field = getelementptr %Frame, ptr %frame, i32 0, i32 5, i32 4
  %operands = load ptr, ptr %operands.field
  %results.field = getelementptr %Frame, ptr %frame, i32 0, i32 6, i32 4
  %results = load ptr, ptr %results.field
  %count = call i64 %prepare(ptr %operands, ptr %results)
  store i64 1, ptr %pool.slot
  call i1 @ask_pool(ptr %frame, i64 144, i64 32, ptr %pool.slot, ptr null)  ; ThreadPool_NumThreads
  %pool = load i64, ptr %pool.slot
  %allowed = load i64, ptr @zoo_threads
  %all_work = mul i64 %count, %work
  %first_box = getelementptr ptr, ptr @mailboxes, i64 1
  %seen = load atomic ptr, ptr %first_box monotonic, align 8
  %is_awake = icmp eq ptr %seen, %first_box
  %price = select i1 %is_awake, i64 5000, i64 50000
  %worthwhile = udiv i64 %all_work, %price
  %at_hand = call i64 @llvm.umin.i64(i64 %pool, i64 %allowed)
  %useful = call i64 @llvm.umin.i64(i64 %count, i64 %worthwhile)
  %wanted = call i64 @llvm.umin.i64(i64 %at_hand, i64 %useful)
  %threads = call i64 @llvm.umax.i64(i64 %wanted, i64 1)

  %sizes = mul i64 %threads, %size
  %bytes = add i64 %sizes, 64
  %memory = call ptr @malloc(i64 %bytes)
  %job = call ptr @malloc(i64 88)
  %has_memory = icmp ne ptr %memory, null
  %has_job = icmp ne ptr %job, null
  %has_both = and i1 %has_memory, %has_job
  br i1 %has_both, label %start, label %refuse
refuse:
  call void @free(ptr %memory)
  call void @free(ptr %job)
  ; Error_Create, with the code RESOURCE_EXHAUSTED
  %error = call ptr @ask_xla(ptr %frame, i64 48, i64 28, ptr @no_memory, ptr inttoptr (i64 8 to ptr), ptr null)
  ret ptr %error

start:
  %beyond = getelementptr i8, ptr %memory, i64 63
  %workspaces = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
  %j2 = insertvalue %Job zeroinitializer, i64 %threads, 2
  %j3 = insertvalue %Job %j2, i64 1, 3
  %j4 = insertvalue %Job %j3, i64 %count, 4
  %j5 = insertvalue %Job %j4, i64 %threads, 5
  %j6 = insertvalue %Job %j5, i64 %size, 6
  %j7 = insertvalue %Job %j6, ptr %workspaces, 7
  %j8 = insertvalue %Job %j7, ptr %tasks, 8
  %j9 = insertvalue %Job %j8, ptr %operands, 9
  %j10 = insertvalue %Job %j9, ptr %results, 10
  store %Job %j10, ptr %job
  %team = load ptr, ptr @zoo_team
  %lender = load atomic i64, ptr %team monotonic, align 8
  %self = call i64 @$THREAD_ID()
  %is_lender = icmp eq i64 %self, %lender
  %is_shared = icmp ugt i64 %threads, 1
  %borrows = and i1 %is_lender, %is_shared
  br i1 %borrows, label %borrow, label %recruit
borrow:
  call void @borrow(ptr %team, ptr %job)
  call void @free(ptr %memory)
  call void @free(ptr %job)
  ret ptr null
recruit:
  %called = phi i64 [1, %start], [%more, %post], [%more, %wake], [%more, %absent]
  %is_short = icmp ult i64 %called, %threads
  br i1 %is_short, label %post, label %join
post:
  %more = add i64 %called, 1
  %box = getelementptr ptr, ptr @mailboxes, i64 %called
  %delivery = cmpxchg ptr %box, ptr %box, ptr %job release monotonic
  %is_delivered = extractvalue { ptr, i1 } %delivery, 1
  br i1 %is_delivered, label %recruit, label %wake
wake:
  %is_coming = call i1 @ask_pool(ptr %frame, i64 136, i64 40, ptr @help, ptr %job)  ; ThreadPool_Schedule
  br i1 %is_coming, label %recruit, label %absent
absent:
  call void @leave(ptr %job)
  br label %recruit

join:  ; this thread works too, so it waits only for tasks that are running, never for a thread to be free
  call void @work(ptr %job, i64 0)
  %done.field = getelementptr %Job, ptr %job, i32 0, i32 1
  br label %check
check:
  %done = load atomic i64, ptr %done.field acquire, align 8
  %is_busy = icmp ult i64 %done, %count
  br i1 %is_busy, label %wait, label %end
wait:
  call i32 @$YIELD()
  br label %check
end:
  call void @free(ptr %memory)
  call void @leave(ptr %job)
  ret ptr null
}

declare i32 @$YIELD()
declare i64 @$THREAD_ID()
declare void @llvm.x86.sse2.pause()
declare void @llvm.aarch64.isb(i32)

; The first store to each page of a new array traps into the operating system, which can take longer than the
; kernel's own work. Linux will use pages of 2 MB in place of 4 kB if it is asked to, as NumPy asks it.
define void @zoo_use_huge_pages(ptr %array, i64 %size) {
  %beyond = getelementptr i8, ptr %array, i64 4095
  %page = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -4096)
  %length = sub i64 %size, 4096
  $ON_LINUX call i32 @madvise(ptr %page, i64 %length, i32 14)
  ret void
}

declare i32 @madvise(ptr, i64, i32)
